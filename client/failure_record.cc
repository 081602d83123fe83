#include "client/failure_record.h"

#include "shm/channel.h"

namespace gradbus::client {
namespace {

const char* Describe(uint32_t touched) {
  if (touched == kTouchedOutputs) return "outputs";
  return touched == kTouchedAccumulators ? "accumulators" : "outputs and accumulators";
}

}  // namespace

void MessageFailures::Check(uint64_t number) const {
  if (!HasFailed(number)) return;
  const bool written = number <= last_posted && touched.at(number);
  throw Error(failure.code(),
              fmt::format("{} ({})", failure.what(),
                          written ? "this receive's output may be partly written"
                                  : "this message has written nothing on this rank"),
              failure.ranks(), written ? kTouchedOutputs : 0);
}

Error FailureRecord::ErrorOf(uint64_t sequence) const {
  const auto with = [this](const std::string& note, uint32_t flags) {
    return Error(failure.code(), fmt::format("{} ({})", failure.what(), note), failure.ranks(),
                 flags);
  };
  if (last_success < shm::kJoinSequence) return failure;
  const uint64_t index = sequence - last_success - 1;
  if (index < touched.size() && touched[index] != 0) {
    return with(fmt::format("this operation's {} may be partly written", Describe(touched[index])),
                touched[index]);
  }
  uint64_t first = 0;
  while (first < touched.size() && touched[first] == 0) ++first;
  if (first == touched.size()) return with("no failed operation has written anything", 0);
  if (first > index) return with("this operation has written nothing, but a later one may have", 0);
  // The join has the first fence, and is no operation.
  return with(
      fmt::format(
          "this operation has written nothing, but the {} of operation {} may be partly written",
          Describe(touched[first]), last_success + first),
      kTouchedEarlier);
}

}  // namespace gradbus::client
