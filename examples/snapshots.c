/* Trains with sharded weights, commits every step, and goes on when any rank or the daemon is lost.
 * Build: cc snapshots.c -lgradbus -o snapshots
 * Run:   gradbus run -n 4 --max-restarts 3 ./snapshots [STEPS]     and kill one of its ranks. */
#include <gradbus.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { kFeatures = 64 };

/* All that a rank needs to go on after a step. */
typedef struct {
  float weights[kFeatures]; /* Only this rank's chunk, at the front. No other rank has it. */
  unsigned seed;            /* This rank's place in its data. */
  float loss;               /* A running mean, which is the same on all ranks. */
} State;

#define TRY(call)                              \
  do {                                         \
    const gradbus_status status_ = (call);     \
    if (status_ != GRADBUS_OK) return status_; \
  } while (0)

static gradbus_buffer buffer_of(const char* name, void* data, size_t bytes, uint32_t flags) {
  gradbus_buffer buffer = GRADBUS_BUFFER_INIT;
  buffer.name = name;
  buffer.data = data;
  buffer.bytes = bytes;
  buffer.flags = flags;
  return buffer;
}

/* Fits a linear model to one sample, whose target has weight i for feature i. */
static gradbus_status run_step(gradbus_group* group, State* state) {
  float weights[kFeatures];
  gradbus_fence fence = 0;
  TRY(gradbus_all_gather(group, state->weights, weights, kFeatures, GRADBUS_FLOAT32, &fence));
  TRY(gradbus_wait(group, fence, GRADBUS_FOREVER));

  float gradient[kFeatures + 1]; /* The loss travels with it. */
  float error = 0;
  for (int i = 0; i < kFeatures; ++i) {
    state->seed = (state->seed * 1664525U) + 1013904223U;
    gradient[i] = ((float)(state->seed >> 16) / 32768) - 1;
    error += (weights[i] - (float)i) * gradient[i];
  }
  for (int i = 0; i < kFeatures; ++i) gradient[i] *= 2 * error;
  gradient[kFeatures] = error * error;
  TRY(gradbus_all_reduce(group, gradient, gradient, kFeatures + 1, GRADBUS_FLOAT32, GRADBUS_AVERAGE,
                         &fence));
  TRY(gradbus_wait(group, fence, GRADBUS_FOREVER));

  /* The last commit has been copying the weights in the background until now. */
  TRY(gradbus_snapshot_wait_for_copies(group));
  const gradbus_range own =
      gradbus_chunk(kFeatures, gradbus_world_size(group), gradbus_rank(group));
  for (uint64_t i = own.begin; i < own.end; ++i)
    state->weights[i - own.begin] -= 0.001F * gradient[i];
  state->loss += 0.1F * (gradient[kFeatures] - state->loss);
  return GRADBUS_OK;
}

/* Goes back to the last step that all ranks have committed, and trains from there to the end. */
static gradbus_status train(gradbus_group* group, State* state, int64_t steps) {
  const gradbus_buffer buffers[] = {
      buffer_of("weights", state->weights, sizeof(state->weights), GRADBUS_BACKGROUND),
      buffer_of("seed", &state->seed, sizeof(state->seed), 0),
      buffer_of("loss", &state->loss, sizeof(state->loss), GRADBUS_REPLICATED),
  };
  const size_t count = sizeof(buffers) / sizeof(buffers[0]);
  int64_t step = GRADBUS_NO_STEP;
  TRY(gradbus_snapshot_agree(group, &step));
  if (step == GRADBUS_NO_STEP) {
    *state = (State){.seed = gradbus_rank(group) + 1};
  } else {
    TRY(gradbus_snapshot_restore(group, buffers, count));
    fprintf(stderr, "rank %d goes on after step %" PRId64 "\n", gradbus_rank(group), step);
  }
  while (++step < steps) {
    TRY(run_step(group, state));
    TRY(gradbus_snapshot_commit(group, step, buffers, count));
  }
  return gradbus_snapshot_wait(group);
}

static void check(gradbus_status status) {
  if (status == GRADBUS_OK) return;
  fprintf(stderr, "%s\n", gradbus_last_error());
  _Exit(1);
}

int main(int argc, char** argv) {
  const int64_t steps = argc > 1 ? strtoll(argv[1], NULL, 10) : 20000;
  gradbus_client* client = NULL;
  gradbus_group* group = NULL;
  check(gradbus_connect(NULL, &client));
  check(gradbus_join(client, NULL, &group));

  State state = {0};
  gradbus_status status = GRADBUS_OK;
  /* Any other error is the program's own, and would only happen again. */
  while ((status = train(group, &state, steps)) == GRADBUS_RANK_LOST ||
         status == GRADBUS_DAEMON_LOST || status == GRADBUS_DEADLINE_EXCEEDED) {
    check(gradbus_rejoin(group, NULL, GRADBUS_FOREVER));
  }
  check(status);
  if (gradbus_rank(group) == 0) printf("final loss %.9g\n", state.loss);
  gradbus_disconnect(client);
  return 0;
}
