// Finding the batch entries whose first keys are the same memory, as when requests share pages.
//
// Only a few keys are compared here. Whoever reads a tile once for several entries checks all of
// it.
#pragma once

#include "direct.h"

namespace attnfuse {

constexpr int MOST_SHARERS = 32, LEAST_SHARED_TILES = 2;

// Entries with as many rows each, and with their first tiles in common.
struct Sharers {
  i64 entries[MOST_SHARERS];
  i64 size, rows, tiles;
  i64 splits, first_item, first_saved;  // the rows of each split wait in turn, from first_saved on
};

template <class P>
class Prefixes {
  struct Membership {
    i64 group, place;  // a group of -1 is none
  };
  struct Slot {  // of a hash table
    uintptr_t address;
    i64 entry;
  };
  const P& p;
  const i64 entries, capacity;
  Buffer<Membership> memberships;
  Buffer<Slot> table;

  uintptr_t last_key(const typename P::Entry& e, i64 tiles) const {
    return uintptr_t(p.address(Nth<0>{}, e, p.place(e, tiles * TILE - 1)));
  }
  // By bisection, given that they have `known` in common.
  i64 common_tiles(i64 one, i64 other, i64 known) const {
    auto a = p.entry(one), b = p.entry(other);
    for (i64 most = min(p.key_count(a), p.key_count(b)) / TILE; known < most;) {
      i64 middle = (known + most + 1) / 2;
      if (last_key(a, middle) == last_key(b, middle)) known = middle;
      else most = middle - 1;
    }
    return known;
  }

  // Calls f(an earlier entry, this one) where a decoding entry's tile of this depth is another's.
  // It returns which of the two later ones are to meet.
  template <class Meet>
  void each_match(i64 depth, Meet f) {
    for (i64 n = 0; n < capacity; n++) table[n].address = 0;
    for (i64 n = 0; n < entries; n++) {
      auto e = p.entry(n);
      i64 rows = p.row_count(e);
      if (memberships[n].group >= 0 || rows == 0 || !is_direct<P>(rows)) continue;
      if (p.key_count(e) < depth * TILE) continue;
      uintptr_t address = last_key(e, depth) * DIRECT_ROWS + rows;
      i64 at = (address * 0x9E3779B97F4A7C15 >> 32) % capacity;
      while (table[at].address && table[at].address != address) at = (at + 1) % capacity;
      table[at] = {address, table[at].address ? f(table[at].entry, n) : n};
    }
  }
  i64 join(i64 leader, i64 entry, i64 depth) {
    Membership& first = memberships[leader];
    if (first.group < 0) {
      groups[count] = {{leader}, 1, p.row_count(p.entry(leader)), INT64_MAX};
      first = {count++, 0};
    }
    Sharers& group = groups[first.group];
    if (group.size == min(i64(MOST_SHARERS), Features<P>::ROWS / group.rows)) return entry;
    group.tiles = min(group.tiles, common_tiles(leader, entry, depth));
    memberships[entry] = {first.group, group.size};
    group.entries[group.size++] = entry;
    return leader;
  }

 public:
  Buffer<Sharers> groups;
  i64 count = 0, items = 0, saved = 0, members = 0;  // the last, of the largest group

  Prefixes(const P& p, i64 threads)
      : p(p),
        entries(P::SHARES_PAGES ? p.entries() : 0),
        capacity(2 * entries + 1),
        memberships(entries),
        table(capacity),
        groups(entries / 2) {
    if constexpr (P::SHARES_PAGES)
      if (memberships && table && groups) find(), cut(threads);
  }

  // The longest prefixes come first, in powers of two.
  void find() {
    for (i64 n = 0; n < entries; n++) memberships[n].group = -1;
    i64 longest = 0;
    each_match(LEAST_SHARED_TILES, [&](i64 earlier, i64 entry) {
      longest = max(longest, p.key_count(p.entry(entry)) / TILE);
      return earlier;
    });
    if (!longest) return;
    for (i64 depth = i64(1) << (63 - __builtin_clzll(longest)); depth >= LEAST_SHARED_TILES;
         depth /= 2)
      each_match(depth, [&](i64 leader, i64 entry) { return join(leader, entry, depth); });
  }
  void cut(i64 threads) {
    double total = 0;
    for (i64 n = 0; n < count; n++) total += groups[n].size * groups[n].tiles;
    for (i64 n = 0; n < count; n++) {
      Sharers& group = groups[n];
      i64 wanted = threads == 1 ? 1 : i64(4 * threads * group.size * group.tiles / total + 0.5);
      group.splits = clamp(wanted, 1, group.tiles / LEAST_SHARED_TILES);
      group.first_item = items, group.first_saved = saved;
      items += group.splits, saved += group.splits * group.size * group.rows;
      members = max(members, group.size);
    }
  }

  const Sharers& of_item(i64 item) const {
    return groups[last_at_most(item, count, [&](i64 n) { return groups[n].first_item; })];
  }
  // How many of an entry's keys are attended with others'.
  i64 shared_keys(i64 entry) const {
    return count && memberships[entry].group >= 0 ? groups[memberships[entry].group].tiles * TILE
                                                  : 0;
  }
  // Calls f(where the entry's rows wait) for each split of its prefix.
  template <class Visit>
  void each_part(i64 entry, Visit f) const {
    if (!shared_keys(entry)) return;
    const Sharers& group = groups[memberships[entry].group];
    for (i64 split = 0; split < group.splits; split++)
      f(group.first_saved + (split * group.size + memberships[entry].place) * group.rows);
  }
};

}  // namespace attnfuse
