#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "cli/rank_processes.h"

namespace gradbus::cli {

// The Python processes that wait, with the ranks' imports done, to replace a rank.
//
// The ranks list their imports in a file, which all processes inherit. A spare also inherits a
// socket, from which it reads a rank's variables as NAME=VALUE, each ended by a null byte.
class Spares {
 public:
  // Borrows `processes`. It exports a variable, so no other thread may be reading those yet.
  Spares(const RankProcesses& processes, std::vector<std::string> command, int count);
  ~Spares();

  // Starts spares until there are enough.
  void Replenish();
  // Turns the oldest spare into a rank with these variables, and returns its pid if there is one.
  std::optional<pid_t> Take(const Variables& variables);

 private:
  struct Spare {
    pid_t pid;
    UniqueFd socket;
  };

  void ForgetDead();

  const RankProcesses& processes_;
  const std::vector<std::string> command_;
  size_t count_;
  UniqueFd import_log_;
  std::deque<Spare> waiting_;
  size_t deaths_ = 0;  // Since a spare was last taken.
};

}  // namespace gradbus::cli
