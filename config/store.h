#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "config/layers.h"

namespace gradbus::config {

// The settings of a running daemon. A change is all or nothing: one that throws has changed
// nothing. Any thread may call it, but it reads files, so the event loop must not.
class Store {
 public:
  struct File {
    std::string path;  // Empty for none.
    bool optional = false;
  };
  struct View {
    std::string file;
    std::vector<Value> running;
    std::vector<Value> pending;  // What a restart would change.
    std::string reload_error;    // Why the latest reload was refused, if it was.
  };
  struct Change {
    std::vector<Value> applied;
    std::vector<Value> pending;
  };
  // Puts the keys that apply at once into effect.
  using Apply = std::function<void(const Settings&)>;

  Store(File file, Layer variables, Layer flags);

  const Settings& initial() const { return initial_; }
  bool reload_failed() const { return reload_failed_; }
  View Get() const;

  Change Reload(const Apply& apply);
  // Overrides all other layers until the daemon exits. An entry without text ends its override.
  Change Set(const std::vector<Entry>& entries, const Apply& apply);

 private:
  Layer Read() const;
  Change Adopt(const Layer& file, const Layer& set, const Apply& apply);

  const File file_;
  const Layer variables_;
  const Layer flags_;
  Settings initial_;
  std::atomic<bool> reload_failed_ = false;

  mutable std::mutex mutex_;
  Layer from_file_;
  Layer set_ = {Source::kSet, {}, ""};
  View view_;
};

}  // namespace gradbus::config
