// Reading the PTX of one kernel.
#pragma once

#include <sstream>

#include "opcodes.h"

namespace simulator {

struct Step {
  std::string text;
  std::optional<Operand> guard;  // the `p` of `@p`
  std::optional<int> jumps_to;
  Action action;  // unless it jumps
  bool needs_whole_warp = false;
};

class Kernel {
 public:
  Names names;
  std::vector<Step> steps;
  int required_threads = 0;

  explicit Kernel(const std::string& ptx) {
    std::string text = without_comments_and_notes(ptx);
    size_t entry = text.find(".visible .entry"), open = text.find('(', entry);
    size_t close = text.find(')', open), body = text.find('{', close);
    for (auto& declaration : split(text.substr(0, entry), ';')) {
      if (!contains(declaration, ".func")) names.declare(declaration);
    }
    for (auto& parameter : split(text.substr(open + 1, close - open - 1), ','))
      names.add_parameter(parameter);
    if (size_t at = text.find(".reqntid", close); at < body)
      std::sscanf(&text[at], ".reqntid %d", &required_threads);
    read_body(text, body);
    resolve_branches();
  }

 private:
  struct Branch {
    size_t step;
    std::string label;
    std::vector<int> scopes;
  };

  static std::string without_comments_and_notes(const std::string& ptx) {
    static const std::set<std::string> NOTES = {".loc",    ".file",         ".version",
                                                ".target", ".address_size", ".pragma"};
    std::istringstream lines(ptx);
    std::string kept;
    for (std::string line; std::getline(lines, line);) {
      line = trimmed(line.substr(0, line.find("//")));
      if (line.starts_with(".section")) break;  // the rest is for debuggers
      if (!NOTES.contains(line.substr(0, line.find_first_of(SPACES)))) kept += line + "\n";
    }
    return kept;
  }

  void read_body(const std::string& text, size_t at) {
    do {
      at = text.find_first_not_of(" \t\n;", at);
      size_t word_end = text.find_first_of(" \t\n;:", at);
      if (text.at(at) == '{' || text[at] == '}') {
        text[at++] == '{' ? names.open_scope() : names.close_scope();
      } else if (text.at(word_end) == ':' && text[word_end + 1] != ':') {
        labels_[{names.scopes.back(), text.substr(at, word_end - at)}] = steps.size();
        at = word_end + 1;
      } else {
        size_t end = text.find(';', at);
        std::string statement = trimmed(text.substr(at, end - at));
        statement[0] == '.' ? names.declare(statement) : read_step(statement);
        at = end + 1;
      }
    } while (names.scopes.size() > 1);
  }

  void read_step(std::string statement) {
    Step& step = steps.emplace_back();
    step.text = statement.substr(0, 160);
    if (statement[0] == '@') {
      size_t end = statement.find_first_of(SPACES);
      step.guard = names.operand(statement.substr(1, end - 1));
      statement = trimmed(statement.substr(end));
    }
    std::string name = statement.substr(0, statement.find_first_of(" \t\n{["));
    std::string arguments = trimmed(statement.substr(name.size()));
    if (opcode_of(name) == "bra") {
      branches_.push_back({steps.size() - 1, arguments, names.scopes});
    } else {
      step.action = decode(name, arguments, names);
      step.needs_whole_warp = BY_THE_WHOLE_WARP.contains(opcode_of(name));
    }
  }

  void resolve_branches() {
    for (const Branch& branch : branches_) {
      for (int scope : branch.scopes) {  // the innermost is last, and wins
        if (auto found = labels_.find({scope, branch.label}); found != labels_.end())
          steps[branch.step].jumps_to = found->second;
      }
      if (!steps[branch.step].jumps_to) throw Fault("there is no label " + branch.label);
    }
  }

  std::map<std::pair<int, std::string>, int> labels_;  // by scope and name
  std::vector<Branch> branches_;
};

}  // namespace simulator
