// A site's forward pass: the walk over the keys that feeds its reductions.
#pragma once

#include "direct.h"
#include "order.h"
#include "partial.h"
#include "schedule.h"

namespace attnfuse {

constexpr int FEWEST_STREAMED = 4;  // tiles; shorter streams would lie too close together

// One thread's scratch memory. The blocks of a bundle share out its rows.
template <class P>
struct Scratch {
  using F = Features<P>;
  alignas(64) float transposed[F::QUERIES * TILE];
  alignas(64) float values[TILE * F::VALUES];
  alignas(64) float queries[F::ROWS * F::QUERIES];
  Partial<P> partials[F::ROWS];
};

// The steps that a thread takes on a block of rows.
template <class P>
struct Forward : Block<P> {
  using B = Block<P>;
  using F = Features<P>;
  using B::p, B::e, B::rows, B::count, B::picked, B::spans, B::active, B::start, B::keys;
  static constexpr int VALUE = F::VALUE;

  // Where keys lie innermost, a vector is of neighbouring keys, which are then read in order.
  static constexpr bool STREAMED = !P::ALWAYS_STAGED && !F::has_keys_innermost();
  static constexpr bool READS_KEY = P::WEIGHT_READS_KEY || P::SCORE_READS_KEY;

  bool direct;
  alignas(64) float dots[P::PRODUCTS][CHUNK * TILE];  // the first becomes scores, then weights
  float *transposed, *values, *queries;
  Partial<P>* partials;

  Matrix queries_of(int i) { return {queries + F::start(i), F::QUERIES}; }
  Matrix results() { return {partials[0].result, sizeof(Partial<P>) / sizeof(float)}; }

  void begin(const P& program, const Item& item, int member, Scratch<P>& scratch) {
    B::begin(program, item.entry + member, item.first_row, item.height);
    transposed = scratch.transposed, values = scratch.values;
    queries = scratch.queries + member * count * F::QUERIES;
    partials = scratch.partials + member * count;
    direct = is_direct<P>(p.row_count(e));
    each<P::PRODUCTS>([&](auto i) {
      constexpr int I = i.value;
      if (direct) this->template stage_queries<I, F::in_pairs(I)>(queries_of(I));
      else this->template stage_queries<I, P::PAIRED[I]>(queries_of(I));
    });
    clear();
  }
  OUTLINE void clear() {
    for (int i = 0; i < count; i++) partials[i].clear();
  }

  // Takes a bundle of blocks through one split of their keys.
  OUTLINE static void attend(Forward* bundle, int members, i64 split, i64 splits) {
    i64 first = INT64_MAX, stop = 0;
    for (int m = 0; m < members; m++)
      if (auto own = bundle[m].tiles(); own.stop)
        first = min(first, own.first), stop = max(stop, own.stop);
    if (!stop) return;
    const i64 tiles = stop - first, end = first + tiles * (split + 1) / splits;
    for (i64 tile = first + tiles * split / splits; tile < end; tile++) {
      if constexpr (STREAMED)
        if (i64 done = bundle->direct ? attend_in_streams(bundle, members, tile, end) : 0) {
          tile += done - 1;
          continue;
        }
      Bundle<P> alike;
      alike.size = 0;
      const B* before = nullptr;
      for (int m = 0; m < members; m++) {
        before = bundle[m].enter(tile, before) ? bundle + m : nullptr;
        if (!before) continue;
        if (alike.size && !bundle[m].is_like(*alike.blocks[0])) attend_tile(alike), alike.size = 0;
        alike.blocks[alike.size++] = bundle + m;
      }
      if (alike.size) attend_tile(alike);
    }
  }
  // A mask may treat the heads differently.
  bool is_like(const B& other) const {
    return active == other.active && B::hull.first == other.hull.first &&
           B::hull.stop == other.hull.stop;
  }
  static Forward& member(const Bundle<P>& bundle, int n) {
    return *static_cast<Forward*>(bundle.blocks[n]);
  }

  OUTLINE static void attend_tile(const Bundle<P>& bundle) {
    if (!member(bundle, 0).direct) member(bundle, 0).attend_staged();
    else if constexpr (!P::ALWAYS_STAGED) attend_directly(bundle, 1);
  }

  // Takes the tiles from `tile` on that are seen whole, as streams that lie far apart. Returns how
  // many they were.
  OUTLINE static i64 attend_in_streams(Forward* blocks, int members, i64 tile, i64 stop) {
    // One head's keys lie in order already, and gain less than sorting their scores would cost.
    if (READS_KEY && members == 1) return 0;
    for (int m = 0; m < members; m++) stop = tile + blocks[m].whole_tiles(tile, stop);
    const i64 tiles = stop - tile, most = min(STRETCH, CHUNK / blocks->count);
    if (tiles < FEWEST_STREAMED) return 0;
    Bundle<P> bundle;
    bundle.size = members;
    for (int m = 0; m < members; m++)
      blocks[m].list_rows(tile), blocks[m].gap = tiles * SEGMENT, bundle.blocks[m] = blocks + m;
    for (i64 done = 0; done < tiles; done += most) {
      const int stretch = min(most, tiles - done);
      for (int m = 0; m < members; m++)
        blocks[m].locate_in_streams(blocks[m].start, stretch + 1, m ? blocks + m - 1 : nullptr);
      attend_directly(bundle, stretch);
    }
    return tiles;
  }

  // The scores of these tiles come first, and then their values.
  OUTLINE static void attend_directly(const Bundle<P>& bundle, int tiles) {
    const int active = bundle.blocks[0]->active;
    const int size = ceil_div(active, ceil_div(active, GROUP));
    alignas(64) float spare[F::VALUES + 1];
    Groups<P> groups;
    auto to_next_tile = [&] {
      groups.first_place += TILE;
      for (int g = 0; g < groups.count; g++) groups.each[g].lines += active * TILE;
    };
    each<P::PRODUCTS>([&](auto i) {
      list_groups(bundle, i.value, size, nullptr, groups);
      for (int tile = 0; tile < tiles; tile++, to_next_tile())
        each_group(size, [&](auto m, int) { dot_directly<decltype(i)::value, m.value>(groups); });
    });
    if (active % size) __builtin_memset(spare, 0, sizeof spare);
    list_groups(bundle, VALUE, size, spare, groups);
    for (int tile = 0; tile < tiles; tile++, to_next_tile()) {
      for (int n = 0; n < bundle.size; n++) member(bundle, n).find_weights(tile * active);
      each_group(size, [&](auto m, int) { weigh_directly<m.value>(groups); });
    }
  }
  // For one product or the values. A block's last group may repeat rows of the one before, and
  // their results then go to `spare`.
  OUTLINE static void list_groups(const Bundle<P>& bundle, int product, int size, float* spare,
                                  Groups<P>& groups) {
    groups.count = 0, groups.members = bundle.size, groups.first_place = 0;
    for (int n = 0; n < bundle.size; n++) {
      Forward& f = member(bundle, n);
      Matrix rows = product == VALUE ? f.results() : f.queries_of(product);
      for (int next = 0; next < f.active; next += size) {
        const int first = min(next, f.active - size);
        Group<P>& group = groups.each[groups.count++];
        group.block = &f, group.lines = f.dots[product == VALUE ? 0 : product] + first * TILE;
        for (int m = 0; m < size; m++)
          group.rows[m] = spare && first + m < next ? spare : rows.row(f.picked[first + m]);
      }
    }
  }
  // In streams, dots and weights are in the order of reading, and scores in that of their keys.
  INLINE void find_weights(int first_line) {
    constexpr bool paired = F::in_pairs(VALUE);
    if (!STREAMED || B::gap == SEGMENT) return exponentiate<paired>({0, active}, first_line);
    bool ordered = READS_KEY;
    for (int i = 0; i < active; i++) ordered |= !spans[i].full;
    if (ordered) exponentiate_in_order(first_line);
    else exponentiate<paired>({0, active}, first_line);
    start += SEGMENT;
  }
  OUTLINE void exponentiate_in_order(int first_line) {
    for (int n = 0; n < P::PRODUCTS; n++)
      for (int i = 0; i < active; i++) by_stream(dots[n] + (first_line + i) * TILE);
    exponentiate<false>({0, active}, first_line);
    for (int i = 0; i < active; i++)
      in_turns<F::in_pairs(VALUE)>(dots[0] + (first_line + i) * TILE);
  }

  void stage() {
    each<P::PRODUCTS>([&](auto i) {
      constexpr int I = i.value;
      this->template stage_transposed<I>(transposed + F::start(I) * TILE);
    });
    this->template stage_upright<VALUE, P::PAIRED[VALUE]>({values, F::VALUES});
  }
  void attend_staged() {
    stage();
    for (int first = 0; first < active; first += CHUNK) {
      Range chunk{first, min(first + CHUNK, active)};
      each<P::PRODUCTS>([&](auto i) { find_dots<i.value>(chunk); });
      exponentiate<P::PAIRED[VALUE]>(chunk);
      weigh(chunk);
    }
  }

  // Takes the blocks of entries that share a prefix through one split of it.
  OUTLINE static void attend_prefix(Forward* blocks, const Sharers& group, i64 split) {
    for (i64 tile = group.tiles * split / group.splits;
         tile < group.tiles * (split + 1) / group.splits; tile++) {
      bool together = blocks[0].enter(tile);
      for (int m = 0; m < group.size && together; m++)
        together = blocks[m].list_rows(tile) && blocks[m].sees_all_of(blocks[0]);
      if (together) blocks[0].attend_for_all(group.size);
      for (int m = 0; m < group.size && !together; m++)
        if (blocks[m].enter(tile)) attend_tile({1, {blocks + m}});
    }
  }
  // Whether every row sees the whole tile, and it is the same memory as the other's.
  bool sees_all_of(const B& other) const {
    if (!B::whole || active != count) return false;
    uintptr_t difference = 0;
    for (int run = 0; run < TILE; run += P::RUN)
      for (int k = run; k < run + min(P::RUN, 2); k++) {  // the rest of a run is evenly spaced
        const auto place = p.place(e, start + k);
        each<VALUE + 1>([&](auto i) {
          difference |=
              uintptr_t(p.stored(i, e, place)) ^ uintptr_t(p.stored(i, other.e, other.places[k]));
        });
      }
    return !difference;
  }
  // The blocks that follow this one have their rows right after its own in the scratch memory, so
  // it multiplies them all. Each then makes its own scores.
  void attend_for_all(int members) {
    const int all = members * count, step = CHUNK / count * count;
    stage();
    for (int i = count; i < all; i++) picked[i] = i;
    active = all;
    for (int first = 0; first < all; first += step) {
      Range chunk{first, min(first + step, all)};
      each<P::PRODUCTS>([&](auto i) { find_dots<i.value>(chunk); });
      for (int i = chunk.first; i < chunk.stop; i += count) {
        Forward& owner = this[i / count];
        const int line = (i - first) * TILE, size = count * TILE;
        for (int n = 0; i && n < P::PRODUCTS; n++)
          for (int k = 0; k < size; k += W) at(owner.dots[n] + k) = at(dots[n] + line + k);
        owner.template exponentiate<P::PAIRED[VALUE]>({0, count});
        for (int k = 0; i && k < size; k += W) at(dots[0] + line + k) = at(owner.dots[0] + k);
      }
      weigh(chunk);
    }
    active = count;
  }

  template <int I>
  OUTLINE void find_dots(Range chunk) {
    this->template multiply_keys<I>(queries_of(I), transposed + F::start(I) * TILE, chunk, dots[I]);
  }
  OUTLINE void weigh(Range chunk) {
    constexpr bool paired = P::PAIRED[VALUE];
    Matrix weights{dots[0], TILE}, staged{values, F::VALUES}, sums = results();
    sums.picked = picked + chunk.first;
    this->template each_band<VALUE>(chunk, [&](Range band, Range depth, auto meanwhile) INLINED {
      if (paired) depth = {depth.first / 2, (depth.stop + 1) / 2};
      multiply_band<paired ? PAIRED : PLAIN>(weights, staged, sums, band, {0, P::HEAD[VALUE]},
                                             depth, true, meanwhile);
    });
  }

  // Turns dots into scores, and those into the factors on the values.
  template <bool Paired>
  OUTLINE void exponentiate(Range chunk, int first_line = 0) {
    const P p = B::p;  // copies, which the stores below cannot alias
    const auto e = B::e;
    for (int i = chunk.first; i < chunk.stop; i++) {
      const int line = (first_line + i - chunk.first) * TILE;
      Partial<P>& partial = partials[picked[i]];
      vf scores[TILE / W];
      const bool spans_all = spans[i].stop - spans[i].first == TILE;
      if (spans[i].full && spans_all) {
        const auto row = rows[picked[i]].at;
        UNROLL_BY(4)
        for (int k = 0; k < TILE; k += W)
          scores[k / W] = p.unmasked_score(e, row, B::key_at(k), W, dots_at(line + k).of);
      } else if (P::SUMMARIZED && spans_all) {
        const auto row = rows[picked[i]].at;
        UNROLL_BY(4)
        for (int k = 0; k < TILE; k += W)
          scores[k / W] = p.score(e, row, B::key_at(k), W, dots_at(line + k).of);
      } else {
        score_in_part(i, line);
        UNROLL
        for (int k = 0; k < TILE; k += W) scores[k / W] = at(dots[0] + line + k);
      }
      if constexpr (P::HAS_TOP) {
        vf top = scores[0];
        UNROLL
        for (int n = 1; n < TILE / W; n++) top = greater(scores[n], top);
        partial.top = greater(top, partial.top);
        if (__builtin_expect(any_above(top, splat(partial.base + P::SLACK)), 0))
          partial.rebase(greatest_lane(top));
      }
      const vf base = greater(splat(partial.base), splat(-__FLT_MAX__));
      const vf label = splat(p.label(e, rows[picked[i]].at));
      vf totals[P::TOTALS];
      each<P::TOTALS>([&](auto t) INLINED { totals[t.value] = partial.totals[t.value]; });
      ROLLED
      for (int k = 0; k < TILE; k += 4 * W) {
        vf indices[4], terms[P::TOTALS][4];
        UNROLL
        for (int n = 0; n < 4; n++) indices[n] = B::indices_at(k + n * W);
        P::terms(scores + k / W, indices, label, base, terms);
        each<P::TOTALS>([&](auto t) INLINED {
          const vf* x = terms[t.value];
          vf four = P::merged(t, P::merged(t, x[0], x[1]), P::merged(t, x[2], x[3]));
          totals[t.value] = P::merged(t, totals[t.value], four);
        });
        UNROLL
        for (int n = 0; n < 4; n += 2) {
          const int key = k + n * W;
          vf a = terms[0][n], b = terms[0][n + 1];
          if constexpr (P::WEIGHTED) a = weighted(i, key, a), b = weighted(i, key + W, b);
          if constexpr (Paired) at(dots[0] + line + key / 2) = pack_pairs(a, b);
          else at(dots[0] + line + key) = a, at(dots[0] + line + key + W) = b;
        }
      }
      each<P::TOTALS>([&](auto t) INLINED { partial.totals[t.value] = totals[t.value]; });
    }
  }
  struct Dots {
    vf of[P::PRODUCTS];
  };
  INLINE Dots dots_at(int place) const {
    Dots x;
    UNROLL
    for (int n = 0; n < P::PRODUCTS; n++) x.of[n] = at(dots[n] + place);
    return x;
  }
  // For a row whose mask matters in this tile. The scores replace the first product's dots.
  OUTLINE void score_in_part(int i, int line) {
    const auto& row = rows[picked[i]].at;
    const auto span = spans[i];
    ROLLED
    for (int k = 0; k < TILE; k += W) {
      vf score = splat(P::ABSENT);
      if (k < span.stop && k + W > span.first) {
        const i64 j = B::key_at(k);
        const int n = lanes_left(j, keys);
        Dots x = dots_at(line + k);
        vf found = span.full ? p.unmasked_score(e, row, j, n, x.of) : p.score(e, row, j, n, x.of);
        score = B::within(span, k) ? found : score;
      }
      at(dots[0] + line + k) = score;
    }
  }
  INLINE vf weighted(int i, int k, vf x) const {
    return B::whole ? x * p.weight(e, rows[picked[i]].at, B::key_at(k), W)
                    : weighted_in_part(i, k, x);
  }
  OUTLINE vf weighted_in_part(int i, int k, vf x) const {
    if (k >= spans[i].stop) return vf{};
    vf weight = p.weight(e, rows[picked[i]].at, start + k, lanes_left(start + k, keys));
    return B::within(spans[i], k) ? x * weight : vf{};
  }

  // Writes the rows, after going back for the hidden keys of those that need them.
  void finish() {
    bool again = false;
    for (int i = 0; i < count; i++) {
      if (B::misses_keys(top_of(i))) {
        B::show_all(rows[i]);
        partials[i].clear();
        again = true;
      } else {
        B::hide_all(rows[i]);
      }
    }
    if (again) attend(this, 1, 0, 1);
    for (int i = 0; i < count; i++) write_row(i);
  }

  INLINE float top_of(int i) const {
    return max(greatest_lane(partials[i].top), p.sink(e, rows[i].at));
  }

  void write_row(int i) {
    const auto& row = rows[i].at;
    const Partial<P>& partial = partials[i];
    vf finished[P::STATS + 1];
    const float top = P::HAS_STATS || P::HAS_SINK ? top_of(i) : 0;
    const float factor = partial.finish(top, p.sink(e, row), finished);
    const float sum = finished[P::STATS][0];
    if constexpr (P::HAS_STATS) p.write_stats(e, row, finished);
    bool normal = sum > 0;
    vf scale = splat(factor / sum);
    vf fill =
        splat(normal || (sum == 0 && P::EMPTY_IS_ZERO) || !keeps_nan(row) ? 0.0f : NOT_A_NUMBER);
    for (int d = 0; d < P::HEAD[VALUE]; d += W) {
      int n = P::HEAD[VALUE] % W ? min(W, P::HEAD[VALUE] - d) : W;
      p.write_result(e, row, d, n, normal ? at(partial.result + d) * scale : fill);
    }
  }
  OUTLINE bool keeps_nan(const typename P::Row& row) const {
    for (i64 j = 0; j < keys; j += W) {
      int n = lanes_left(j, keys);
      if (any(p.keeps_nan(e, row, j, n) & first_lanes(n))) return true;
    }
    return false;
  }
};

template <class P>
i64 forward(Arguments arguments, Threads threads) {
  P p{arguments};
  if (p.entries() == 0 || p.rows() == 0) return DONE;
  Prefixes<P> prefixes(p, threads.count);
  Schedule<P> schedule(p, threads, prefixes);
  if (!schedule.jobs) return OUT_OF_MEMORY;
  if (!prefixes.items) threads = schedule.threads;
  const i64 members = max(schedule.members, prefixes.members);
  Buffer<Scratch<P>> scratch(threads.count);
  Buffer<Forward<P>> blocks(threads.count * members);
  Buffer<Partial<P>> saved(schedule.saved + prefixes.saved);
  Partial<P>* of_prefixes = &saved[schedule.saved];
  Buffer<i64> arrived(schedule.saved ? schedule.items : 0);
  if (!scratch || !blocks || !saved || !arrived) return OUT_OF_MEMORY;
  for (i64 n = 0; schedule.saved && n < schedule.items; n++) arrived[n] = 0;

  if constexpr (P::SHARES_PAGES)
    threads.share(prefixes.items, [&](i64 number, i64 thread) {
      const Sharers& group = prefixes.of_item(number);
      const i64 split = number - group.first_item, count = group.size * group.rows;
      Forward<P>* own = &blocks[thread * members];
      for (int m = 0; m < group.size; m++)
        own[m].begin(p, {group.entries[m] - m, 1, 0, group.rows}, m, scratch[thread]);
      Forward<P>::attend_prefix(own, group, split);
      for (int i = 0; i < count; i++)
        of_prefixes[group.first_saved + split * count + i] = scratch[thread].partials[i];
    });
  schedule.threads.share(schedule.items, [&](i64 number, i64 thread) {
    Item item = schedule[number];
    Forward<P>* bundle = &blocks[thread * members];
    for (int m = 0; m < item.members; m++) {
      bundle[m].begin(p, item, m, scratch[thread]);
      if constexpr (P::SHARES_PAGES) bundle[m].start_at(prefixes.shared_keys(item.entry + m));
    }
    Forward<P>::attend(bundle, item.members, item.split, item.splits);
    if (item.splits > 1) {
      Partial<P>* partials = scratch[thread].partials;
      i64 count = item.members * bundle->count;
      auto kept = [&](i64 split, int i) -> Partial<P>& {
        return saved[item.saved + split * count + i];
      };
      for (int i = 0; i < count; i++) kept(item.split, i) = partials[i];
      // Whoever comes last merges the splits, in their own order.
      if (__atomic_add_fetch(&arrived[item.leader], 1, __ATOMIC_ACQ_REL) < item.splits) return;
      for (int i = 0; i < count; i++) partials[i].clear();
      for (i64 split = 0; split < item.splits; split++)
        for (int i = 0; i < count; i++) partials[i].absorb(kept(split, i));
    }
    for (int m = 0; m < item.members; m++) {
      if constexpr (P::SHARES_PAGES)
        prefixes.each_part(item.entry + m, [&](i64 first) {
          for (int i = 0; i < bundle[m].count; i++)
            bundle[m].partials[i].absorb(of_prefixes[first + i]);
        });
      bundle[m].finish();
    }
  });
  return DONE;
}

}  // namespace attnfuse
