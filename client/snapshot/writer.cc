#include "client/snapshot/writer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "client/background_thread.h"

namespace gradbus::client::snapshot {
namespace {

constexpr Milliseconds kMirrorGrace{5000};

}  // namespace

Writer::Writer(Task task, DeviceContexts& devices)
    : task_(std::move(task)),
      devices_(devices),
      file_(task_.prepare_file(0, task_.plan.bytes)),
      own_size_{task_.plan.mirrored_bytes, task_.plan.entries.size()} {
  std::ranges::copy(task_.plan.entries, file_.Entries(own_size_.entries).begin());
  Copy(/*background=*/false);
  // A commit with nothing left to copy is whole on this node when it returns.
  if (std::ranges::none_of(task_.plan.sources, &Buffer::background)) file_.Finish(task_.header);
  thread_ = StartBackgroundThread("gradbus-commit", std::bind_front(&Writer::Run, this));
}

Writer::~Writer() { finished_.wait_for(kMirrorGrace); }

void Writer::Copy(bool background) {
  Copier copier(devices_);
  for (size_t i = 0; i < task_.plan.entries.size(); ++i) {
    const Entry& entry = task_.plan.entries[i];
    const Buffer& source = task_.plan.sources[i];
    if (source.background == background && entry.length != 0)
      copier.CopyOut(source, entry.begin, file_.Bytes(entry.offset, entry.length));
  }
  copier.Wait();
}

void Writer::Run(const std::stop_token& stop) {
  bool copied = false;
  try {
    Peers peers(task_.group, [&] { return stop.stop_requested(); });
    try {
      if (std::ranges::any_of(task_.plan.sources, &Buffer::background)) {
        Copy(/*background=*/true);
        file_.Finish(task_.header);
      }
      copied = true;
      copying_.set_value();
      if (task_.nodes.count() > 1) Mirror(peers);
    } catch (const std::exception& error) {
      peers.Abort(error.what());
      throw;
    }
  } catch (const std::exception&) {
    if (!copied) copying_.set_value();
    return finishing_.set_exception(std::current_exception());
  }
  finishing_.set_value();
}

void Writer::Mirror(Peers& peers) {
  const auto contents = [](File& file, const MirrorSize& size) {
    return file.Bytes(sizeof(FileHeader), size.bytes - sizeof(FileHeader));
  };
  const int holder = task_.nodes.MirrorOf(peers.rank());
  const std::vector<int> sources = task_.nodes.MirroredBy(peers.rank());
  mirror_sizes_.resize(sources.size());
  peers.Send(std::as_bytes(std::span(&own_size_, 1)), holder);
  for (size_t i = 0; i < sources.size(); ++i)
    peers.Receive(std::as_writable_bytes(std::span(&mirror_sizes_[i], 1)), sources[i]);
  peers.WaitForMessages();

  peers.Send(contents(file_, own_size_), holder);
  std::vector<File*> mirrors;
  for (size_t i = 0; i < sources.size(); ++i) {
    mirrors.push_back(&task_.prepare_file(1 + i, mirror_sizes_[i].bytes));
    peers.Receive(contents(*mirrors[i], mirror_sizes_[i]), sources[i]);
  }
  peers.WaitForMessages();

  for (size_t i = 0; i < sources.size(); ++i) {
    const auto [bytes, entries] = mirror_sizes_[i];
    for (Entry& entry : mirrors[i]->Entries(entries)) {
      if (entry.offset + entry.length > bytes) entry.length = 0;
    }
    FileHeader header = task_.header;
    header.alias.rank = header.alias.former_rank = sources[i];
    header.entries = entries;
    mirrors[i]->Finish(header);
  }
}

}  // namespace gradbus::client::snapshot
