// Samples each row's token, or ranks its best few for beam search, as kvext/sampling/ does on the
// host.
//   logits   [n_rows, vocab_size]; the rule's masks and penalty are applied in place
//   results  [n_rows, 1 + most_ranked]: the token and the top score, then a ranking, unsorted
// If the top score is not finite, nothing is sampled, and the token is the one that has that score.
//
// A block takes one row, and sorts nothing. Top-k, top-p and the draw each search for the score at
// which a running sum reaches a target. The search is a radix select, which builds a histogram for
// each byte of the score's key. Probabilities are summed as fixed-point integers, called masses, so
// the order of the additions cannot change a result.
// Bound by L2, which holds the row between passes.
#include "cuda/device.cuh"

namespace kvext::cuda {
namespace {

using Mass = unsigned long long;

constexpr int kMostThreads = 512, kBins = 256, kGroupBins = 16, kInFlight = 8;
constexpr uint64_t kAllBatches = ~uint64_t{0};
constexpr float kTopMass = 0x1p38f;  // the best token's mass; 2^24 of these still fit in 64 bits

struct Shared {
  Mass bins[kBins], groups[kBins / kGroupBins];
  Mass bests[2][kWarpSize];
  unsigned n_ranked;
  // The histogram's low and high words follow this struct: [2, kBins, n_warps]. Each bin has
  // several copies, over which the lanes spread their additions, because most of a row falls into a
  // few bins.
};

// Returns a key that sorts in ascending order. A higher score has a lower key, and NaN the lowest.
__device__ unsigned key_of(float score) {
  const unsigned bits = __float_as_uint(score == 0 ? 0 : score);
  return score != score ? 0 : bits >> 31 ? bits : bits ^ 0x7fffffff;
}

__device__ float score_of(unsigned key) {
  return __uint_as_float(key >> 31 ? key : key ^ 0x7fffffff);
}

struct Mask {
  __device__ Mask(const Choose& c, int index)
      : words(index >= 0 && index < c.n_masks ? c.masks + index * ceil_div(c.vocab_size, 32)
                                              : nullptr) {}

  __device__ bool has(int id) const { return words && words[id / 32] >> id % 32 & 1; }

  const uint32_t* words;
};

// The key at which a running sum passes its target.
struct Found {
  unsigned key;
  Mass into;  // how far into that key's mass the target lies
  Mass mass;  // of all the tokens with that key
  Mass total;
};

// One row's scores. Each is read and written by one thread only, so they need no barrier.
struct Scores {
  // Calls `body` for this thread's scores, which it loads in batches of kInFlight. It visits only
  // the batches whose bits are set in `batches`, and returns the bits of those in which `body`
  // returned true.
  template <class Body>
  __device__ uint64_t each_of(uint64_t batches, Body body) const {
    uint64_t kept = 0, bit = 1;
    for (int first = threadIdx.x; first < size;
         first += kInFlight * blockDim.x, bit = bit << 1 | bit >> 63) {
      if (!(batches & bit)) continue;
      float loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int id = first + i * blockDim.x;
        loaded[i] = id < size ? values[id] : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int id = first + i * blockDim.x;
        if (id < size && body(id, loaded[i])) kept |= bit;
      }
    }
    return kept;
  }

  template <class Body>
  __device__ void each(Body body) const {
    each_of(kAllBatches, [&](int id, float score) { return body(id, score), false; });
  }

  // Finds where the running sum of the tokens' masses passes `target_of(total)`. The sum runs in
  // the order of their scores or, with `by_id`, of their ids.
  template <class MassOf, class TargetOf>
  __device__ Found find(bool by_id, MassOf mass_of, TargetOf target_of) const {
    Shared& shared = shared_memory<Shared>();
    const int n_copies = blockDim.x / kWarpSize, copy = threadIdx.x % kWarpSize % n_copies;
    unsigned *lows = reinterpret_cast<unsigned*>(&shared + 1), *highs = lows + kBins * n_copies;
    const int first_shift = !by_id ? 24 : size > 1 << 16 ? 16 : size > 1 << 8 ? 8 : 0;
    Found found{};
    uint64_t batches = kAllBatches;  // each byte leaves fewer batches for the next to visit
    for (int shift = first_shift; shift >= 0; shift -= 8) {
      batches = each_of(batches, [&](int id, float score) {
        const unsigned key = (by_id ? id : key_of(score)) >> shift;
        const Mass mass = key >> 8 == found.key ? mass_of(id, score) : 0;
        if (!mass) return false;
        const unsigned at = key % kBins * n_copies + copy, low = mass;
        const unsigned high = (mass >> 32) + (atomicAdd(lows + at, low) > ~low);
        if (high) atomicAdd(highs + at, high);
        return true;
      });
      __syncthreads();
      for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) {
        Mass sum = 0;
        for (int i = 0; i < n_copies; ++i) {
          const int at = bin * n_copies + (i ^ copy);  // so that lanes use different banks
          sum += Mass{highs[at]} << 32 | lows[at];
          lows[at] = highs[at] = 0;
        }
        const Mass group = lane_sum(sum, kGroupBins);
        shared.bins[bin] = sum;
        if (bin % kGroupBins == 0) shared.groups[bin / kGroupBins] = group;
      }
      __syncthreads();
      if (shift == first_shift) {
        for (Mass group : shared.groups) found.total += group;
        found.into = min(Mass(target_of(found.total)), found.total - 1);
      }
      int bin = 0;
      for (; bin < kBins - kGroupBins && found.into >= shared.groups[bin / kGroupBins];
           bin += kGroupBins) {
        found.into -= shared.groups[bin / kGroupBins];
      }
      for (; bin < kBins - 1 && found.into >= shared.bins[bin]; ++bin)
        found.into -= shared.bins[bin];
      found.key = found.key << 8 | bin, found.mass = shared.bins[bin];
    }
    return found;
  }

  // Finds the token that has `rank` tokens before it, ignoring scores of -infinity. If there are
  // too few tokens, it finds the last.
  __device__ Found at_rank(int rank) const {
    return find(
        false, [](int, float score) { return Mass{score > -kInfinity}; },
        [=](Mass) { return rank; });
  }

  // Returns the id that the target fell on, among the tokens that tie at the found key. Each of
  // them has the mass `each_mass`.
  __device__ int id_at(const Found& found, Mass each_mass) const {
    const auto is_tied = [&](int, float score) { return Mass{key_of(score) == found.key}; };
    return find(true, is_tied, [&](Mass) { return found.into / max(each_mass, Mass{1}); }).key;
  }

  float* values;
  int size;
};

// Applies the masks and the repetition penalty. Returns the best token, with its key in the high 32
// bits and its id in the low ones.
__device__ Mass process(const Choose& c, const Rule& rule, const Scores& scores) {
  const Mask allowed(c, rule.allowed), penalised(c, rule.penalised), banned(c, rule.banned);
  Mass bests[2] = {~Mass{0}, ~Mass{0}};  // with the bans, and without
  scores.each([&](int id, float score) {
    if (allowed.words && !allowed.has(id)) score = -kInfinity;
    if (penalised.has(id) && score != -kInfinity) {
      score = score > 0 ? (rule.penalty ? score / rule.penalty : -kLowest) : score * rule.penalty;
    }
    if (allowed.words || penalised.words) scores.values[id] = score;
    bests[0] = min(bests[0], Mass{key_of(banned.has(id) ? -kInfinity : score)} << 32 | id);
    bests[1] = min(bests[1], Mass{key_of(score)} << 32 | id);
  });
  Shared& shared = shared_memory<Shared>();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      bests[i] = min(bests[i], __shfl_xor_sync(kWholeWarp, bests[i], step));
    }
    if (threadIdx.x % kWarpSize == 0) shared.bests[i][threadIdx.x / kWarpSize] = bests[i];
  }
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    bests[0] = min(bests[0], shared.bests[0][warp]),
    bests[1] = min(bests[1], shared.bests[1][warp]);
  }
  // If the bans would remove every token that the grammar allows, the bans are ignored.
  if (allowed.words && bests[0] >> 32 == key_of(-kInfinity)) return bests[1];
  if (banned.words) {
    scores.each([&](int id, float) {
      if (banned.has(id)) scores.values[id] = -kInfinity;
    });
  }
  return bests[0];
}

// The tokens that top-k, top-p and min-p leave, and their masses.
struct Candidates {
  __device__ float exponent(float score) const { return (score - top) / temperature; }
  __device__ Mass mass(float score) const { return expf(exponent(score)) * kTopMass; }

  __device__ bool has(int id, float score) const {
    const unsigned key = key_of(score);
    return (key < last_key || (key == last_key && id <= last_id)) &&
           (min_p == 0 || expf(exponent(score)) >= min_p);
  }

  __device__ Mass operator()(int id, float score) const { return has(id, score) ? mass(score) : 0; }

  // Makes the found token the last one that stays, in the order of scores.
  __device__ void end_at(const Scores& scores, const Found& found, Mass each_mass) {
    last_key = found.key;
    if (found.mass - found.into > each_mass) last_id = scores.id_at(found, each_mass);
  }

  float top, temperature = 1, min_p = 0;
  unsigned last_key = ~0u;
  int last_id = 1 << 24;
};

__device__ Candidates limited(const Rule& rule, const Scores& scores, float top) {
  Candidates kept{top, rule.temperature};
  if (rule.top_k > 0 && rule.top_k < scores.size)
    kept.last_key = scores.at_rank(rule.top_k - 1).key;
  if (rule.top_p < 1) {
    const Found found =
        scores.find(false, kept, [&](Mass total) { return ceil(rule.top_p * total) - 1; });
    kept.end_at(scores, found, kept.mass(score_of(found.key)));
  }
  kept.min_p = rule.min_p;
  return kept;
}

// Draws a token. As on the host, the draw goes through the tokens by id, or by score after top-p.
__device__ int draw(const Rule& rule, const Scores& scores, const Candidates& kept) {
  const bool by_id = rule.top_p >= 1;
  const Found found = scores.find(by_id, kept, [&](Mass total) { return rule.uniform * total; });
  return by_id ? found.key : scores.id_at(found, kept.mass(score_of(found.key)));
}

// Returns Gumbel noise for a token, made from the output of SplitMix64 at that token's index.
__device__ float gumbel(uint64_t seed, int id) {
  uint64_t bits = seed + (id + 1) * 0x9e3779b97f4a7c15u;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
  return -logf(-logf((unsigned(bits >> 41) + 0.5f) * 0x1p-23f));
}

__device__ void rank(const Rule& rule, const Scores& scores, const Candidates& kept, Ranked* places,
                     int n_places) {
  const float log_total = logf(scores.find(true, kept, [](Mass) { return 0; }).total / kTopMass);
  const auto noise = [&](int id) { return rule.samples ? gumbel(rule.seed, id) : 0; };
  scores.each([&](int id, float score) {
    const float value = kept.exponent(score) - log_total + rule.offset;
    scores.values[id] = kept.has(id, score) ? value + noise(id) : -kInfinity;
  });
  Candidates best{};
  best.end_at(scores, scores.at_rank(n_places - 1), 1);
  scores.each([&](int id, float key) {
    if (!best.has(id, key)) return;
    const unsigned place = atomicAdd(&shared_memory<Shared>().n_ranked, 1u);
    if (place < unsigned(n_places)) places[place] = {id, key - noise(id), key};
  });
}

__global__ void __launch_bounds__(kMostThreads, 1) choose(Choose c) {
  const Rule& rule = c.rules[blockIdx.x];
  const Scores scores{c.logits + int64_t{blockIdx.x} * c.vocab_size, c.vocab_size};
  Ranked* results = c.results + int64_t{blockIdx.x} * (1 + c.most_ranked);
  const int n_places = min(rule.n_ranked, c.most_ranked);
  for (int i = threadIdx.x; i < c.most_ranked; i += blockDim.x) results[1 + i] = {-1, 0, 0};
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.n_ranked = 0;
  for (unsigned i = threadIdx.x; i < 2 * kBins * blockDim.x / kWarpSize; i += blockDim.x) {
    reinterpret_cast<unsigned*>(&shared + 1)[i] = 0;
  }

  const Mass best = process(c, rule, scores);
  const float top = score_of(best >> 32);
  int token = unsigned(best);
  if (top > -kInfinity && top < kInfinity) {
    const Candidates kept = rule.samples ? limited(rule, scores, top) : Candidates{top};
    if (n_places > 0) {
      rank(rule, scores, kept, results + 1, n_places);
    } else if (rule.samples) {
      token = draw(rule, scores, kept);
    }
  }
  if (threadIdx.x == 0) results[0] = {token, top, top};
}

}  // namespace

void add_launches(Plan& plan, const Choose& c) {
  int n_threads = kWarpSize;
  while (n_threads < kMostThreads && n_threads * kInFlight < c.vocab_size) n_threads *= 2;
  const int shared_bytes = sizeof(Shared) + 2 * kBins * n_threads / kWarpSize * sizeof(unsigned);
  add_launch(plan, {c.n_rows, shared_bytes, n_threads}, choose, c);
}

}  // namespace kvext::cuda
