#include "config/file.h"

#include <yaml-cpp/yaml.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/printable.h"
#include "base/user_path.h"

namespace gradbus::config {
namespace {

constexpr const char* kShape =
    "write each setting as \"key: value\" on a line of its own, not indented, and quote a value "
    "that has brackets";

std::string PlaceOf(const std::string& path, const YAML::Mark& mark) {
  return fmt::format("{}:{}", Printable(path), mark.line + 1);
}

// YAML reads a word that begins with ! as a tag, and not as part of the value.
void RefuseTag(const std::string& path, const YAML::Node& node) {
  const std::string& tag = node.Tag();
  // The parser gives these tags to what has none.
  if (tag.empty() || tag == "?" || tag == "!") return;
  Throw(ErrorCode::kInvalidArgument,
        "{}: {:?} is a YAML tag, which gradbusd does not read; remove it, or quote a value that "
        "begins with !",
        PlaceOf(path, node.Mark()), tag);
}

Entry EntryOf(const std::string& path, const YAML::Node& name, const YAML::Node& value) {
  RefuseTag(path, name);
  RefuseTag(path, value);
  Entry entry = {name.Scalar(), value.Scalar(), PlaceOf(path, name.Mark())};
  if (!name.IsScalar() || value.IsMap() || value.IsSequence()) {
    Throw(ErrorCode::kInvalidArgument, "{}: {:?} holds a list or further keys; {}", entry.place,
          entry.name, kShape);
  }
  return entry;
}

}  // namespace

Layer ReadFile(const std::string& path) try {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) {
    Throw(ErrorCode::kInvalidArgument, "cannot read the config file {:?}: {}; check its path", path,
          DescribeErrno(file ? EISDIR : errno));
  }
  Layer layer = {Source::kFile, {}, std::filesystem::absolute(path).parent_path()};
  for (const YAML::Node& document : YAML::LoadAll(file)) {
    RefuseTag(path, document);
    if (!document.IsMap() && !document.IsNull()) {
      Throw(ErrorCode::kInvalidArgument, "{}: this is no setting; {}",
            PlaceOf(path, document.Mark()), kShape);
    }
    for (const auto& pair : document)
      layer.entries.push_back(EntryOf(path, pair.first, pair.second));
  }
  return layer;
} catch (const YAML::Exception& error) {
  Throw(ErrorCode::kInvalidArgument, "{}: this is not YAML ({}); {}", PlaceOf(path, error.mark),
        Printable(error.msg), kShape);
}

std::string FileLine(const std::string& key, const std::string& text) {
  YAML::Emitter value;
  if (!text.empty()) value << text;
  return fmt::format("{}:{}{}", key, text.empty() ? "" : " ", value.c_str());
}

TlsFiles ReadTls(const TlsFiles& paths) {
  const auto read = [](const std::string& path) {
    std::ostringstream text;
    if (text << std::ifstream(ExpandHome(path)).rdbuf()) return text.str();
    Throw(ErrorCode::kInvalidArgument, "cannot read {:?}, or it is empty; name a PEM file", path);
  };
  return {read(paths.certificate), read(paths.key), read(paths.authority)};
}

}  // namespace gradbus::config
