// Cutting PTX's text into pieces.
#pragma once

#include <string>
#include <vector>

namespace simulator {

constexpr const char* SPACES = " \t\n";

inline bool contains(const std::string& text, const char* part) {
  return text.find(part) != text.npos;
}

inline std::string trimmed(const std::string& text) {
  size_t first = text.find_first_not_of(SPACES), last = text.find_last_not_of(SPACES);
  return first == text.npos ? "" : text.substr(first, last - first + 1);
}

inline std::string last_word(const std::string& text) {
  return text.substr(text.find_last_of(SPACES) + 1);
}

inline std::string without_brackets(const std::string& text) {
  return text.substr(1, text.size() - 2);
}

// A separator inside brackets does not count.
inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (char c : text) {
    depth += (c == '{' || c == '[' || c == '(') - (c == '}' || c == ']' || c == ')');
    if (c == separator && depth == 0) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  for (auto& part : parts) part = trimmed(part);
  if (parts.back().empty()) parts.pop_back();
  return parts;
}

}  // namespace simulator
