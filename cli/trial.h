#pragma once

#include <memory>
#include <string>

namespace gradbus::cli {

// Uses the daemon as a trainer would. Failures are exceptions, with the client library's messages.
class Trial {
 public:
  // An empty `socket` is the usual search, which may start a private daemon.
  explicit Trial(const std::string& socket);
  ~Trial();

  // Sums over two ranks, and checks every element. Returns what it did.
  std::string Reduce() const;

 private:
  struct Session;
  const std::unique_ptr<Session> session_;
};

}  // namespace gradbus::cli
