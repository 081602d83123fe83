// Decides which processes belong to one job when they have no ticket.
//
// Variables such as MASTER_PORT are the same in every run, so they are not enough. Where a launcher
// has an identifier for each launch, that keeps jobs apart. Otherwise the daemon compares the
// ranks' fingerprints, and refuses a rank that seems to come from another launch.
#pragma once

#include <string>

#include "base/join_request.h"

namespace gradbus::client {

struct LaunchedJob {
  // Tells this job from the user's others, and is empty if no variable names one. It is no secret,
  // so the daemon combines it with the user's identity.
  std::string name;
  RendezvousAddress rendezvous;
  LaunchFingerprint fingerprint;
};

// Returns the job of a group with that many ranks. Throws if it spans several nodes but has no
// rendezvous address.
LaunchedJob FindLaunchedJob(std::string_view job_name, int world_size);

// Returns the fingerprint of a rank whose ticket may have come from whoever listens at MASTER_PORT,
// as with PyTorch. It holds only the script's name, since such ranks often differ in other ways.
LaunchFingerprint FingerprintOfScript();

// Returns whether torchrun has started this process as that rank, and has since exited. Such a rank
// must not join, because on several nodes nothing else tells it from those of the next launch.
bool OutlivedTorchrun(int rank, int world_size);
inline constexpr const char* kOutlivedTorchrun =
    "the torchrun that started this process has exited; end the process, and launch again";

}  // namespace gradbus::client
