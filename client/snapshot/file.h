// The layout of a snapshot file, and one process's mapping of it.
//
//   FileHeader | Entry ... | pieces that are mirrored | other pieces
//
// Only the process that made a file ever writes it, so a replaced rank that thaws cannot touch what
// its successor writes. Any rank of the job on that node may read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shm/messages.h"

namespace gradbus::client::snapshot {

// One call of gradbus_snapshot_commit on all ranks.
struct Commit {
  uint64_t id = 0;       // Tells it from a commit of the same step before a rollback.
  uint64_t lineage = 0;  // Tells its job from an earlier one that had the same name.
  uint64_t serial = 0;   // Grows with each commit, even across rollbacks. It begins at 1.
  int64_t step = 0;
  int64_t world_size = 0;
};

// Says that a rank of a group, which may have shrunk since, had `former_rank` in a commit.
struct RankAlias {
  int32_t rank = 0;
  int32_t world_size = 0;
  int32_t former_rank = 0;
};

struct FileHeader {
  Commit commit;           // Its id is 0 while the file is being written.
  uint64_t confirmed = 0;  // The serial of the newest commit that the writer knew to be whole.
  RankAlias alias;
  uint32_t entries = 0;
};

// One buffer of one rank, and the piece of it that this file holds, which may be empty. A file that
// lists any buffer of a rank lists all of them.
struct Entry {
  uint64_t name = 0;  // A hash.
  uint64_t size = 0;
  uint64_t begin = 0;  // Of the piece, in the buffer.
  uint64_t length = 0;
  uint64_t offset = 0;  // Of the piece, in the file.
  int32_t rank = 0;
  uint32_t replicated = 0;
};

// Every rank has an empty buffer of this name, so that it is listed even if it has no other.
inline constexpr uint64_t kPlaceholderName = 0;

static_assert(sizeof(FileHeader) == 64 && sizeof(Entry) == 48);

// Gives the entries' pieces their offsets, in order, and returns the size of their file.
uint64_t LayOut(std::span<Entry> entries);

// A mapping of a snapshot file. One thread at a time may call it.
class File {
 public:
  // Returns the size to give a new file that must hold `bytes`, with some room to grow.
  static uint64_t CapacityFor(uint64_t bytes);

  // Maps `file`, which the caller may then close.
  File(const shm::SnapshotFileId& id, int file, bool writable);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const shm::SnapshotFileId& id() const { return id_; }
  // Whether it holds `bytes` without wasting much.
  bool Suits(uint64_t bytes) const { return bytes <= size_ && size_ <= 2 * CapacityFor(bytes); }

  // Returns the header. Its commit's id is 0 unless the file is finished.
  FileHeader ReadHeader() const;
  // Returns a copy of the entries, or nothing unless the file holds that commit.
  std::optional<std::vector<Entry>> ReadEntries(uint64_t commit) const;
  // Returns those bytes, with their pages present.
  std::span<std::byte> Bytes(uint64_t offset, uint64_t length);

  // The writer calls these before and after it changes the entries or the pieces.
  void Invalidate(uint64_t confirmed);
  void Finish(const FileHeader& header);
  std::span<Entry> Entries(size_t count);

 private:
  FileHeader& header() const { return *reinterpret_cast<FileHeader*>(data_); }
  void Populate(size_t block);

  const shm::SnapshotFileId id_;
  const bool writable_;
  const size_t size_;
  std::byte* const data_;
  std::vector<bool> populated_;  // For each block of the size of a huge page.
};

}  // namespace gradbus::client::snapshot
