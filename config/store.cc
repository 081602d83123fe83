#include "config/store.h"

#include <filesystem>
#include <utility>

#include "base/error.h"
#include "config/file.h"

namespace gradbus::config {

Store::Store(File file, Layer variables, Layer flags)
    : file_(std::move(file)),
      variables_(std::move(variables)),
      flags_(std::move(flags)),
      from_file_(Read()) {
  Resolved resolved = Resolve({from_file_, variables_, flags_});
  initial_ = std::move(resolved.settings);
  view_.file = file_.path;
  view_.running = std::move(resolved.values);
}

Layer Store::Read() const {
  std::error_code unseen;
  const bool absent = file_.optional && !std::filesystem::exists(file_.path, unseen) && !unseen;
  return file_.path.empty() || absent ? Layer() : ReadFile(file_.path);
}

Store::View Store::Get() const {
  const std::scoped_lock lock(mutex_);
  return view_;
}

Store::Change Store::Reload(const Apply& apply) {
  const std::scoped_lock lock(mutex_);
  try {
    Change change = Adopt(Read(), set_, apply);
    view_.reload_error.clear();
    reload_failed_ = false;
    return change;
  } catch (const Error& error) {
    view_.reload_error = error.message();
    reload_failed_ = true;
    throw;
  }
}

Store::Change Store::Set(const std::vector<Entry>& entries, const Apply& apply) {
  const std::scoped_lock lock(mutex_);
  Layer set = set_;
  for (const Entry& entry : entries) {
    const Key& key = FindKey(entry.name);
    if (key.applies != Key::Applies::kAtOnce) {
      Throw(ErrorCode::kInvalidArgument,
            "{} needs a restart; put it in the config file, and restart gradbusd", key.name);
    }
    std::erase_if(set.entries, [&](const Entry& old) { return &FindKey(old.name) == &key; });
  }
  for (const Entry& entry : entries) {
    if (!entry.text.empty()) set.entries.push_back(entry);
  }
  return Adopt(from_file_, set, apply);
}

Store::Change Store::Adopt(const Layer& file, const Layer& set, const Apply& apply) {
  const Resolved next = Resolve({file, variables_, flags_, set});
  apply(next.settings);
  Change change;
  for (size_t i = 0; i < next.values.size(); ++i) {
    const Value& value = next.values[i];
    const bool differs = value.text != view_.running[i].text;
    if (differs && value.key->applies == Key::Applies::kAtRestart) {
      change.pending.push_back(value);
      continue;
    }
    if (differs) change.applied.push_back(value);
    view_.running[i] = value;
  }
  view_.pending = change.pending;
  from_file_ = file;
  set_ = set;
  return change;
}

}  // namespace gradbus::config
