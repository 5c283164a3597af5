// Says the letter that a hash of the whole sequence picks. A token that is lost,
// repeated or taken from another sequence's cache changes all that follows.
#include <caravan/generate.h>

extern "C" int usleep(unsigned);

using namespace caravan::generation;

constexpr int letter_a = 324;  // in refllama's vocabulary

struct State {
  int cache[cache_tokens];
  float logits[vocabulary];
};

__device__ void babble(const caravan::Step& step) {
  usleep(20000);  // So that faults find streams under way.
  State& state = *step.scratch<State>();
  for (int row = 0; row < step.rows; row++) state.cache[step.place(row, step.position(row))] = step.token(row);

  for (int s = 0; s < step.samples; s++) {
    const int row = step.sampled_row(s);
    unsigned hash = 0;
    for (int position = 0; position <= step.position(row); position++)
      hash = (hash ^ state.cache[step.place(row, position)]) * 16777619u;
    for (int token = 0; token < vocabulary; token++) state.logits[token] = token == letter_a + (hash >> 8) % 26;
    step.sample(s, state.logits);
  }
}

CARAVAN_KERNEL(babble, .scratch = sizeof(State));
