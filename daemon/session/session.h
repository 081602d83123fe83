#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/gpu_importer.h"
#include "base/steps.h"
#include "base/unique_fd.h"
#include "daemon/queue/group_member.h"
#include "daemon/session/buffers.h"
#include "daemon/session/quotas.h"
#include "daemon/session/rank_channel.h"
#include "daemon/session/snapshot_store.h"
#include "shm/socket.h"

namespace gradbus::session {

// What the daemon tells every client.
struct HelloInfo {
  uint64_t address = 0;
  StagingGeometry staging;
};

// What all sessions share. It must outlive them.
struct Services {
  HelloInfo hello;
  GroupRegistry& groups;
  JobRegistry& jobs;
  GpuImporter& gpus;
  QuotaTracker& tracker;
  Unmapper& unmapper;
  SnapshotStore& snapshots;
  std::function<void(uint32_t user, std::string_view line)> warn;
  // Calls Session::AddTo() for every session of that user.
  std::function<void(uint32_t user, uint64_t launcher, shm::JobReport&)> report_job;
};

// The daemon's end of one client: its socket, its buffers and its channels.
//
// Only the event loop calls it, and it never blocks. However the client goes, the destructor takes
// its ranks out of their groups before any of its memory is unmapped.
class Session {
 public:
  // If it throws, it leaves `socket` to the caller, who may tell the client why.
  Session(UniqueFd& socket, uint64_t number, const Services& services);
  ~Session();

  // Descriptors for the event loop to watch. The doorbell is never read, since the client shares
  // its blocking mode: watch it edge-triggered. process() is -1 until a hello brings a pidfd.
  int socket() const { return socket_.get(); }
  int doorbell() const { return doorbell_.get(); }
  int process() const { return process_.get(); }
  uint32_t user() const { return peer_.uid; }

  // Answers one message, if there is one. Returns false if the session is over.
  bool Serve();
  void OnDoorbell();
  // Whether the client's process is dying, which its socket shows only much later.
  bool Dead() const;
  bool Waiting() const;
  // Adds its process to the report, if that launcher has started it.
  void AddTo(uint64_t launcher, shm::JobReport& report) const;

 private:
  bool OnHello(shm::Packet& packet);
  // Returns false if it has answered by itself.
  bool Handle(shm::Packet& packet);
  template <class Message = shm::Reply>
  void Answer(const Message& reply, int file = -1);
  void CheckNothingPending() const;
  // Makes the present request a pending one. Returns the function that finishes it, by running
  // `finish` unless the session is over by then. If that throws, the outcome is the error.
  template <class Function>
  auto Defer(Function finish);
  void AnswerPoll();
  void CheckNewBuffer(uint64_t buffer) const;
  void Import(const shm::Import& message, int file);
  bool ImportGpu(const shm::ImportGpu& message, UniqueFd file);
  void Release(const shm::Release& message);
  void FinishImport(uint64_t buffer, GpuImporter::Outcome outcome);
  JoinRequest ReadJoinRequest(const shm::Join& message) const;
  void RegisterTicket(const shm::RegisterTicket& message);
  void Join(const shm::Join& message, int file);
  void RememberJob(const JoinRequest& request);
  void WatchJob(const shm::WatchJob& message);
  void Leave(const shm::Leave& message);
  RankChannel& FindChannel(uint64_t number);
  std::string SecretOf(const std::string& secret, const std::string& launch) const;
  void HoldSnapshots(const shm::HoldSnapshots& message);
  // Answers any kind of shm::SnapshotRequest.
  void ServeSnapshotRequest(shm::Packet& packet);

  const Services services_;
  const uint64_t number_;
  const ucred peer_;
  const QuotaTracker::Charge client_charge_;
  const QuotaTracker::Charge descriptors_charge_;
  const UniqueFd doorbell_;
  const UniqueFd socket_;
  const shm::ChannelGeometry geometry_;

  bool greeted_ = false;
  UniqueFd process_;
  std::string_view end_cause_ = kVanished.cause;
  std::shared_ptr<std::optional<shm::Reply>> pending_;  // The pending request's reply, once known.
  std::vector<GpuShare::Part> parts_;                   // The parts of the import in progress.
  QuotaTracker::Charge parts_charge_;
  std::deque<std::string> tickets_;  // The secrets of its latest tickets.
  JoinRequest last_join_;
  bool is_whole_job_ = false;
  std::string job_;          // The secret of the job to which it is attached, if any.
  std::string watched_job_;  // The same for a launcher.
  shm::ProcessId process_id_;
  uint8_t join_timeouts_ = 0;  // Of the channels that it has left.
  Buffers buffers_;
  std::map<uint64_t, std::unique_ptr<RankChannel>> channels_;
  std::map<uint64_t, SnapshotStore::Hold> snapshot_holds_;
};

}  // namespace gradbus::session
