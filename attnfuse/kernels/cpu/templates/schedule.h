// Cutting a forward pass into items of work that keep every thread busy to the end.
#pragma once

#include "prefixes.h"

namespace attnfuse {

// A block of an entry's rows, over one split of its keys. In decoding, heads that lie together in
// each token make a bundle: `members` entries, with a block each.
struct Item {
  i64 entry, members, first_row, height;
  i64 split, splits;
  i64 leader;  // the number of the item that has the same block's first split
  i64 saved;   // where that item's rows wait to be merged; the other splits' follow
};

// Neighbouring batch entries with the same numbers of rows and of keys.
struct Job {
  i64 first_entry, entries, rows, keys;
  i64 members, height, splits;
  i64 first_item, first_saved;

  // Reading a key costs about as much as eight rows' arithmetic on it.
  double cost() const { return double(entries) * (rows + 8) * (keys + 8); }

  bool continues(const Job& job) const {
    return rows == job.rows && keys == job.keys && first_entry == job.first_entry + job.entries;
  }
  i64 blocks() const { return ceil_div(rows, height); }
  i64 bundles() const { return entries / members; }
  i64 items() const { return bundles() * blocks() * splits; }
  i64 most_splits() const { return max(keys / (2 * TILE), i64(1)); }

  // Whether a key of the first entry is followed in memory by the same key of the second.
  template <class P>
  bool is_interleaved(const P& p) const {
    if (p.heads() < 2 || first_entry % p.heads() || entries % p.heads() || keys == 0) return false;
    auto a = p.entry(first_entry), b = p.entry(first_entry + 1);
    bool adjacent = true;
    each<P::PRODUCTS + 1>([&](auto i) {
      auto step =
          uintptr_t(p.address(i, b, p.place(b, 0))) - uintptr_t(p.address(i, a, p.place(a, 0)));
      adjacent &= step > 0 && step == P::BYTES[i.value];
    });
    return adjacent;
  }
  // The largest bundle that divides the heads, fits the scratch memory and leaves enough items.
  template <class P>
  i64 bundle_size(const P& p, i64 wanted) const {
    if (!is_direct<P>(rows) || !is_interleaved(p)) return 1;
    i64 size = min(min(p.heads(), i64(MOST_MEMBERS)), min(Features<P>::ROWS, 2 * CHUNK) / rows);
    while (size > 1 && (p.heads() % size || entries / size * most_splits() < wanted)) size--;
    return size;
  }

  // Into about `wanted` items: by entries, then by rows, and only then by keys.
  template <class P>
  void cut(const P& p, i64 wanted, i64 threads) {
    i64 most_rows = clamp(entries * rows / wanted / CHUNK * CHUNK, CHUNK, Features<P>::ROWS);
    height = min(rows, even_block<P>(rows, most_rows)), splits = 1;
    members = bundle_size(p, min(wanted, threads));
    i64 units = bundles() * blocks();
    if (P::INVARIANT || units >= wanted) return;
    splits = ceil_div(wanted, units);
    while (wanted >= threads && units * splits % threads) splits++;
    splits = min(most_splits(), splits);
  }

  Item item(i64 number, i64 threads) const {
    i64 own = number - first_item, split = own % splits, unit = own / splits;
    // Late rows go first: under a causal mask they take longest. With many entries the order
    // matters less than finishing one while its keys are cached.
    bool by_entry = entries > 2 * threads || threads == 1;
    i64 entry = by_entry ? unit / blocks() : unit % bundles();
    i64 block = blocks() - 1 - (by_entry ? unit % blocks() : unit / bundles());
    return {first_entry + entry * members,
            members,
            block * height,
            height,
            split,
            splits,
            number - split,
            first_saved + (own - split) * members * height};
  }
};

template <class P>
struct Schedule {
  Threads threads;
  i64 items = 0, saved = 0, members = 1;  // the last, of the largest bundle
  i64 count = 0;
  Buffer<Job> jobs;

  Schedule(const P& p, Threads offered, const Prefixes<P>& prefixes)
      : jobs(P::RAGGED ? p.entries() : 1) {
    if (!jobs) return;
    double total = 0;
    for (i64 n = 0, step = P::RAGGED ? 1 : p.entries(); n < p.entries(); n += step) {
      auto e = p.entry(n);
      Job job{n, step, p.row_count(e), p.key_count(e) - (P::RAGGED ? prefixes.shared_keys(n) : 0)};
      if (job.rows == 0) continue;
      total += job.cost();
      if (count > 0 && job.continues(jobs[count - 1])) jobs[count - 1].entries += step;
      else jobs[count++] = job;
    }
    threads = offered.worth(total * Features<P>::ALL / 8);
    i64 pieces = threads.count == 1 ? 1 : threads.count * (count > 1 ? 8 : 4);
    for (i64 n = 0; n < count; n++)
      jobs[n].cut(p, max(i64(pieces * jobs[n].cost() / total + 0.5), i64(1)), threads.count);
    // Long items go first, and the short ones fill the gaps.
    for (i64 n = 0, front = 0; n < count; n++)
      if (jobs[n].cost() * 4 * pieces > total * jobs[n].items()) std::swap(jobs[n], jobs[front++]);
    for (i64 n = 0; n < count; n++) {
      Job& job = jobs[n];
      job.first_item = items, job.first_saved = saved;
      items += job.items(), members = max(members, job.members);
      if (job.splits > 1) saved += job.items() * job.members * job.height;
    }
  }

  Item operator[](i64 number) const {
    i64 job = last_at_most(number, count, [&](i64 n) { return jobs[n].first_item; });
    return jobs[job].item(number, threads.count);
  }
};

}  // namespace attnfuse
