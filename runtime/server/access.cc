#include "runtime/server/access.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <grpcpp/server_context.h>

#include <algorithm>
#include <optional>

#include "core/files.h"
#include "core/log.h"
#include "core/text.h"
#include "runtime/server/addresses.h"

namespace moiety {
namespace {

constexpr const char* kInstanceEntry = "moiety-instance";
constexpr size_t kLongestKey = 1024;
// gRPC drops a status whose metadata passes 8 KiB, and escaping may triple a message.
constexpr size_t kLongestMessage = 2400;

StatusOr<std::string> ReadKey(const char* flag, const std::string& path) {
  if (path.empty()) return "";
  const StatusOr<std::string> text = ReadFile(path);
  if (!text.ok()) return WithContext(text.status(), flag);
  const std::string key(absl::StripAsciiWhitespace(absl::StripPrefix(*text, "\xef\xbb\xbf")));
  if (key.empty() || key.size() > kLongestKey || !std::ranges::all_of(key, absl::ascii_isgraph)) {
    return Invalid(flag, ": ", path, " must hold one key of 1 to ", kLongestKey,
                   " ASCII characters without spaces, such as the output of `openssl rand -hex 32`");
  }
  return key;
}

// Its time depends on neither the key's characters nor how many of them match.
bool Opens(const std::string& offered, const std::string& key) {
  if (key.empty()) return false;
  size_t difference = offered.size() ^ key.size();
  for (size_t i = 0; i < offered.size(); ++i)
    difference |= static_cast<unsigned char>(offered[i] ^ key[i % key.size()]);
  return difference == 0;
}

std::optional<std::string> Metadata(const grpc::ServerContextBase& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return std::nullopt;
  return std::string(found->second.data(), found->second.size());
}

}  // namespace

StatusOr<Access> Access::Load(const ServerOptions& options, std::string instance_id) {
  Access access;
  access.instance_id_ = std::move(instance_id);
  ASSIGN_OR_RETURN(access.api_key_, ReadKey("--api-key-file", options.api_key_file));
  ASSIGN_OR_RETURN(access.admin_key_, ReadKey("--admin-key-file", options.admin_key_file));
  if (Opens(access.api_key_, access.admin_key_)) {
    LogWarning("the API key is also the admin key, so whoever can generate can change the weights");
  }
  ASSIGN_OR_RETURN(const bool loopback, IsLoopback(options.host));
  if (loopback || (!access.api_key_.empty() && !access.admin_key_.empty())) return access;
  if (!options.insecure) {
    return Invalid("other machines can reach --host ", options.host,
                   ", and whoever can push owns the model; pass --api-key-file and --admin-key-file, or --insecure");
  }
  LogWarning("--insecure: other machines can reach this engine, and it lacks a key");
  return access;
}

grpc::Status Access::Authorize(grpc::ServerContextBase& context, Right right) const {
  const bool open = api_key_.empty() && (right == Right::kGenerate || admin_key_.empty());
  const std::optional<std::string> header = Metadata(context, "authorization");
  const std::string offered(absl::StripPrefix(header ? *header : absl::string_view(), "Bearer "));
  if (!open && !Opens(offered, admin_key_)) {
    if (!Opens(offered, api_key_)) {
      return {grpc::UNAUTHENTICATED, absl::StrCat(header ? "wrong key" : "no key", ": this call needs the engine's ",
                                                  right == Right::kAdmin ? "admin" : "API", " key")};
    }
    if (right == Right::kAdmin) {
      return {grpc::PERMISSION_DENIED,
              absl::StrCat("this call needs the admin key, not the API key",
                           admin_key_.empty() ? "; start the engine with --admin-key-file" : "")};
    }
  }
  const std::optional<std::string> expected = Metadata(context, kInstanceEntry);
  if (!expected || *expected == instance_id_) return grpc::Status::OK;
  context.AddTrailingMetadata(kInstanceEntry, instance_id_);
  return {grpc::FAILED_PRECONDITION,
          absl::StrCat("the engine has restarted, and lost what was pushed: this is instance ", instance_id_, ", not ",
                       Quoted(*expected))};
}

bool Access::MayGenerate(const std::string& key) const {
  return api_key_.empty() || Opens(key, api_key_) || Opens(key, admin_key_);
}

grpc::Status ToGrpc(const Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message().substr(0, kLongestMessage))};
}

}  // namespace moiety
