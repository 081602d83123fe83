/* Fits a linear model with hybrid sharding and gradient accumulation.
 * Build: cc train.c -lgradbus -o train     Run: gradbus run -n 4 ./train */
#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>

enum { kFeatures = 10, kSteps = 300, kMicroSteps = 4 };

static void check(gradbus_status status) {
  if (status == GRADBUS_OK) return;
  fprintf(stderr, "%s\n", gradbus_last_error());
  _Exit(1);
}

static void run(gradbus_group* group, gradbus_op op, gradbus_tensor tensor) {
  op.input_type = GRADBUS_FLOAT32;
  op.tensors = &tensor;
  op.tensor_count = 1;
  gradbus_fence fence = 0;
  check(gradbus_submit(group, &op, &fence));
  check(gradbus_wait(group, fence, GRADBUS_FOREVER));
}

/* Draws one sample, whose target has weight i for feature i. Returns the loss. */
static float backward(const float* weights, float* gradient, unsigned* seed) {
  float error = 0;
  for (int i = 0; i < kFeatures; ++i) {
    *seed = (*seed * 1664525U) + 1013904223U;
    gradient[i] = ((float)(*seed >> 16) / 32768) - 1;
    error += (weights[i] - (float)i) * gradient[i];
  }
  for (int i = 0; i < kFeatures; ++i) gradient[i] *= 2 * error;
  return error * error;
}

int main(void) {
  gradbus_client* client = NULL;
  gradbus_group* group = NULL;
  check(gradbus_connect(NULL, &client));
  check(gradbus_join(client, NULL, &group)); /* The launcher says which rank this is. */
  const int ranks = gradbus_world_size(group);
  const int shard_size = ranks % 2 == 0 ? 2 : 1;
  unsigned seed = gradbus_rank(group) + 1;

  float own_weights[kFeatures] = {0}; /* Only this rank's chunk of each of these is used. */
  float own_gradient[kFeatures] = {0};
  float weights[kFeatures];
  float gradient[kFeatures];
  float loss = 0;
  for (int step = 0; step < kSteps; ++step) {
    gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
    tensor.count = kFeatures;
    tensor.shard_size = shard_size;
    tensor.input = own_weights;
    tensor.output = weights;
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_ALL_GATHER;
    run(group, op, tensor);

    float accumulator[kFeatures] = {0};
    tensor.input = gradient;
    tensor.output = own_gradient;
    tensor.accumulator = accumulator;
    op.kind = GRADBUS_REDUCE_GRADIENT;
    op.level = 2;
    op.scale = 1.0 / (ranks * kMicroSteps);
    for (int micro = 1; micro <= kMicroSteps; ++micro) {
      loss = backward(weights, gradient, &seed);
      op.flags = GRADBUS_ACCUMULATE | (micro < kMicroSteps ? GRADBUS_NO_SYNC : 0);
      run(group, op, tensor);
    }
    for (int i = 0; i < kFeatures / shard_size; ++i) own_weights[i] -= 0.1F * own_gradient[i];
  }
  if (gradbus_rank(group) == 0) printf("final loss %.4f\n", loss);
  gradbus_disconnect(client);
  return 0;
}
