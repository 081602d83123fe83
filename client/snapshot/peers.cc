#include "client/snapshot/peers.h"

#include <limits>
#include <utility>

namespace gradbus::client::snapshot {
namespace {

constexpr int32_t kSnapshotTag = std::numeric_limits<int32_t>::min();
constexpr Milliseconds kGiveUpInterval{100};

}  // namespace

Peers::Peers(std::shared_ptr<Group> group, std::function<bool()> give_up)
    : group_(std::move(group)), place_(group_->assignment()), give_up_(std::move(give_up)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): its formats are checked when compiled.
Peers::~Peers() {
  if (!messages_.empty()) Abort("it could not finish its part of a snapshot");
  for (const uint64_t fence : messages_) {
    try {
      group_->Wait(fence, kMaxTimeout);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is on its way.
    }
  }
}

void Peers::Barrier() { Wait(Submit(GRADBUS_BARRIER, nullptr, nullptr, 0)); }

void Peers::Send(std::span<const std::byte> bytes, int peer) {
  messages_.push_back(Submit(GRADBUS_SEND, bytes.data(), nullptr, bytes.size(), peer));
}

void Peers::Receive(std::span<std::byte> bytes, int peer) {
  messages_.push_back(Submit(GRADBUS_RECV, nullptr, bytes.data(), bytes.size(), peer));
}

void Peers::WaitForMessages() {
  for (; !messages_.empty(); messages_.pop_back()) Wait(messages_.back());
}

void Peers::Abort(std::string_view reason) {
  try {
    group_->Abort(reason);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without a daemon, the group fails too.
  }
}

void Peers::AllGatherBytes(const void* own, std::span<std::byte> all) {
  Wait(Submit(GRADBUS_ALL_GATHER, own, all.data(), all.size()));
}

uint64_t Peers::Submit(gradbus_kind kind, const void* input, void* output, size_t bytes, int peer) {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.input = input;
  tensor.output = output;
  tensor.count = bytes;
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = kind;
  if (kind != GRADBUS_BARRIER) {
    op.input_type = GRADBUS_UINT8;
    op.tensors = &tensor;
    op.tensor_count = 1;
  }
  if (kind == GRADBUS_SEND || kind == GRADBUS_RECV) {
    op.peer = peer;
    op.tag = kSnapshotTag;
  }
  return group_->Submit(&op);
}

void Peers::Wait(uint64_t fence) {
  for (bool aborted = false; !group_->Wait(fence, kGiveUpInterval);) {
    if (!aborted && give_up_()) {
      Abort(kInterrupted);
      aborted = true;
    }
  }
}

}  // namespace gradbus::client::snapshot
