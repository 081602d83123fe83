// Fits a linear model whose weights are sharded over the ranks.
// Build: c++ -std=c++20 train.cc -lgradbus -o train     Run: gradbus run -n 4 ./train
#include <array>
#include <cstdio>
#include <gradbus.hpp>
#include <random>
#include <vector>

namespace {

constexpr int kFeatures = 10;
constexpr int kBatch = 16;
using Weights = std::array<float, kFeatures>;

// Draws a batch, whose targets have weight i for feature i. Returns the loss.
float Backward(const Weights& weights, Weights& gradient, std::mt19937& random) {
  float loss = 0;
  gradient = {};
  for (int sample = 0; sample < kBatch; ++sample) {
    Weights input;
    float error = 0;
    for (int i = 0; i < kFeatures; ++i) {
      input[i] = std::normal_distribution<float>()(random);
      error += (weights[i] - static_cast<float>(i)) * input[i];
    }
    for (int i = 0; i < kFeatures; ++i) gradient[i] += 2 * error * input[i] / kBatch;
    loss += error * error / kBatch;
  }
  return loss;
}

}  // namespace

int main() try {
  gradbus::Group group = gradbus::Client().Join();  // The launcher says which rank this is.
  std::mt19937 random(group.rank());
  std::vector<float> own_weights(group.ChunkSize(kFeatures));
  std::vector<float> own_gradient(own_weights.size());
  Weights weights;
  Weights gradient;
  std::array<float, 1> loss{};
  for (int step = 0; step < 100; ++step) {
    group.AllGather(own_weights, weights).Wait();
    loss[0] = Backward(weights, gradient, random);
    group.ReduceScatter(gradient, own_gradient, GRADBUS_AVERAGE).Wait();
    for (size_t i = 0; i < own_weights.size(); ++i) own_weights[i] -= 0.1F * own_gradient[i];
  }
  group.AllReduce(loss, GRADBUS_AVERAGE).Wait();
  if (group.rank() == 0) std::printf("final loss %.4f\n", loss[0]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
