#include "daemon/cluster/peer_stream.h"

#include <algorithm>

#include "daemon/cluster/peer_codec.h"

namespace gradbus::cluster {

Time PeerStream::Tick(Time now) {
  constexpr int kHeartbeatsPerTimeout = 10;
  const Clock::duration interval = Clock::duration(timeout_) / kHeartbeatsPerTimeout;
  // Silence is declared one interval early, so that the ranks hear of it within the timeout.
  const Time silent = last_heard() + timeout_ - interval;
  if (now >= silent) {
    PostLoss(fmt::format("has been silent for {:.3} s: its link is cut, or it is stopped",
                         Seconds(timeout_ - interval)));
    return now + interval;
  }
  if (now >= last_heartbeat_ + interval) {
    last_heartbeat_ = now;
    Send({});
  }
  return std::min(silent, last_heartbeat_ + interval);
}

}  // namespace gradbus::cluster
