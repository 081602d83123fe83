#include "tests/sim/block.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

namespace gradbus::sim {
namespace {

std::atomic<uint64_t> last_id = 0;

// A lock on a whole file, which belongs to the open file and not to the process.
struct flock WholeFile(int16_t type) {
  struct flock lock{};
  lock.l_type = type;
  return lock;
}

int OpenLocked(const std::string& name, int flags = 0) {
  const int fd = open(PathOf(name).c_str(), O_RDWR | O_CLOEXEC | flags, 0600);
  const struct flock lock = WholeFile(F_RDLCK);
  fcntl(fd, F_OFD_SETLK, &lock);
  return fd;
}

bool InUse(const std::string& name) {
  const int fd = open(PathOf(name).c_str(), O_RDONLY | O_CLOEXEC);
  struct flock lock = WholeFile(F_WRLCK);
  const bool used = fd >= 0 && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  close(fd);
  return used;
}

std::string Prefix(int gpu) { return "gpu" + std::to_string(gpu); }

}  // namespace

Block::Block(std::string name, int fd)
    : name(std::move(name)),
      fd(fd),
      gpu(this->name.at(3) - '0'),
      bytes(lseek(fd, 0, SEEK_END)),
      id(++last_id) {}

Block::~Block() {
  close(fd);
  if (opened_ >= 0) close(opened_);
}

std::shared_ptr<Block> Block::Create(int gpu, uint64_t bytes) {
  if (BytesInUse(gpu) + bytes > kGpuBytes) return nullptr;
  const std::string name =
      Prefix(gpu) + "-" + std::to_string(getpid()) + "-" + std::to_string(++last_id);
  const int fd = OpenLocked(name, O_CREAT | O_EXCL);
  if (ftruncate(fd, static_cast<off_t>(bytes)) != 0) std::abort();
  return std::make_shared<Block>(name, fd);
}

std::shared_ptr<Block> Block::Open(const std::string& name) {
  if (!name.starts_with("gpu") || !InUse(name)) return nullptr;
  return std::make_shared<Block>(name, OpenLocked(name));
}

std::shared_ptr<Block> Block::Import(int fd) {
  std::error_code error;
  return Open(
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), error).filename());
}

int Block::Export() const { return OpenLocked(name); }

void Block::MarkOpened() { opened_ = OpenLocked("opened-" + name, O_CREAT); }

bool Block::OpenedAnywhere() const { return InUse("opened-" + name); }

uint64_t Block::BytesInUse(int gpu) {
  uint64_t total = 0;
  for (const auto& entry : std::filesystem::directory_iterator(PathOf(""))) {
    const std::string name = entry.path().filename();
    if (name.starts_with(Prefix(gpu)) && InUse(name)) total += entry.file_size();
  }
  return total;
}

}  // namespace gradbus::sim
