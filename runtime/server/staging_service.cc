#include "runtime/server/staging_service.h"

#include <grpcpp/server_context.h>
#include <xxhash.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/text.h"
#include "moiety/v1/weights.grpc.pb.h"
#include "runtime/server/access.h"
#include "runtime/server/report_reason.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/rank_sync.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

using Reader = grpc::ServerReader<grpc::ByteBuffer>;

constexpr char kChunkHeader[] = "moiety-chunk-bin";

Status SenderGone() {
  return WithReason(absl::AbortedError("a sender went away in the middle of an upload"), reason::kSenderGone);
}

// The result points into `message`.
Chunk ToChunk(const v1::Chunk& message) {
  Chunk chunk{.checksum = message.checksum(), .written = message.written(), .data = {message.data()}};
  if (message.has_transfer_offset()) chunk.transfer_offset = message.transfer_offset();
  for (const v1::Extent& extent : message.extents()) {
    chunk.extents.push_back(
        {extent.tensor(), extent.offset(), extent.size(), extent.repeats(), extent.stride(), extent.whole_tensors()});
  }
  return chunk;
}

// A link between two GPUs can open and still lose data, so a sender may have its test pattern read back.
Status TryReading(const Handover& handover, uint64_t checksum) {
  if (checksum == 0) return OkStatus();
  std::string pattern(std::min<int64_t>(handover.bytes, 4096), 0);
  const auto view = [&](void* data) { return View::Dense(data, DType::kU8, 1, std::ssize(pattern)); };
  RETURN_IF_ERROR(handover.device->Transfer(view(handover.data), view(pattern.data())));
  if (XXH3_64bits(pattern.data(), pattern.size()) == checksum) return OkStatus();
  return WithReason(absl::FailedPreconditionError("the link to the sender's GPU loses data; use another transport"),
                    reason::kDeviceMemoryUnreachable);
}

// One call of Upload: passes each chunk to the inbox of its push.
class UploadCall {
 public:
  UploadCall(const RankSync& rank, const grpc::ServerContext& context, Reader& reader)
      : rank_(rank), context_(context), reader_(reader) {}

  Status Run() {
    v1::Chunk message;
    const auto& headers = context_.client_metadata();
    if (const auto first = headers.find(kChunkHeader); first != headers.end()) {
      if (!message.ParseFromString({first->second.data(), first->second.size()})) {
        return Invalid("the metadata ", kChunkHeader, " is not a moiety.v1.Chunk");
      }
      RETURN_IF_ERROR(Receive(message));
    }
    for (grpc::ByteBuffer buffer; reader_.Read(&buffer); buffer.Clear()) {
      if (!grpc::SerializationTraits<v1::Chunk>::Deserialize(&buffer, &message).ok()) {
        return Invalid("an uploaded message is not a moiety.v1.Chunk");
      }
      RETURN_IF_ERROR(Receive(message));
    }
    if (!context_.IsCancelled()) return OkStatus();
    ASSIGN_OR_RETURN(const std::shared_ptr<Inbox> inbox, FindInbox(message));
    return inbox->Fail(SenderGone());
  }

 private:
  StatusOr<std::shared_ptr<Inbox>> FindInbox(const v1::Chunk& message) const {
    return rank_.FindInbox(message.push_id());
  }

  Status Receive(const v1::Chunk& message) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Inbox> inbox, FindInbox(message));
    Chunk chunk = ToChunk(message);
    if (message.has_device()) {
      const StatusOr<Handover> handover = OpenDeviceMemory(message.device());
      if (chunk.extents.empty()) return handover.ok() ? TryReading(*handover, chunk.checksum) : handover.status();
      if (!handover.ok()) return inbox->Fail(handover.status());
      chunk.handover = *handover;
    }
    std::vector<grpc::Slice> slices;
    if (message.data_follows()) {
      grpc::ByteBuffer buffer;
      if (!reader_.Read(&buffer)) return inbox->Fail(SenderGone());
      if (!buffer.Dump(&slices).ok()) return inbox->Fail(absl::InternalError("gRPC gave an unreadable message"));
      for (const grpc::Slice& slice : slices) {
        chunk.data.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
      }
    }
    return inbox->Accept(chunk);
  }

  // The sender's allocation stays mapped until the call ends or names another.
  StatusOr<Handover> OpenDeviceMemory(const v1::DeviceMemory& message) {
    Device& device = rank_.worker().backend().device();
    if (!mapped_.mapping || mapped_handle_ != message.cuda_ipc_handle()) {
      mapped_ = {};
      mapped_handle_ = message.cuda_ipc_handle();
      StatusOr<ForeignMemory> opened = device.OpenForeign(mapped_handle_);
      if (!opened.ok()) {
        const std::string advice =
            "; it must come from a living process of this host, on a GPU that the host's first rank uses or can reach "
            "as a peer. Other transports need none of this";
        return WithReason({opened.status().code(),
                           absl::StrCat("cannot open the CUDA IPC handle: ", opened.status().message(), advice)},
                          reason::kDeviceMemoryUnreachable);
      }
      mapped_ = *std::move(opened);
    }
    const int64_t offset = message.offset();
    if (offset < 0 || offset > mapped_.bytes) {
      return Invalid("the offset ", offset, " lies outside the ", mapped_.bytes, " bytes of GPU memory handed over");
    }
    return Handover{&device, static_cast<char*>(mapped_.mapping.get()) + offset, mapped_.bytes - offset,
                    rank_.handover_threads()};
  }

  const RankSync& rank_;
  const grpc::ServerContext& context_;
  Reader& reader_;
  std::string mapped_handle_;
  ForeignMemory mapped_;
};

// Stands in for v1::Staging::Service, whose reader would parse the plain bytes after `data_follows` as a Chunk.
class StagingService final : public grpc::Service {
 public:
  StagingService(const RankSync& rank, const Access& access) : rank_(rank), access_(access) {
    using grpc::internal::RpcServiceMethod;
    using Handler = grpc::internal::ClientStreamingHandler<StagingService, grpc::ByteBuffer, v1::UploadResponse>;
    AddMethod(new RpcServiceMethod("/moiety.v1.Staging/Upload", RpcServiceMethod::CLIENT_STREAMING,
                                   new Handler(&StagingService::Upload, this)));
  }

 private:
  grpc::Status Upload(grpc::ServerContext* context, Reader* reader, v1::UploadResponse*) {
    return access_.Serve(*context, [&] {
      const Status status = UploadCall(rank_, *context, *reader).Run();
      const bool ended = absl::IsNotFound(status);
      return ReportReason(*context, ended ? WithReason(status, reason::kPushNotOpen) : status);
    });
  }

  const RankSync& rank_;
  const Access& access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeStagingService(const RankSync& rank, const Access& access) {
  return std::make_unique<StagingService>(rank, access);
}

}  // namespace moiety
