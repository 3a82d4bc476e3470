#include "runtime/server/staging_service.h"

#include <grpcpp/server_context.h>

#include "core/text.h"
#include "moiety/v1/weights.grpc.pb.h"
#include "runtime/server/access.h"
#include "runtime/server/chunk_message.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/rank_sync.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

using Reader = grpc::ServerReader<grpc::ByteBuffer>;

// The sender's device memory that one stream has mapped.
class HandedMemory {
 public:
  explicit HandedMemory(const RankSync& rank) : rank_(rank) {}

  StatusOr<Handover> Open(const v1::DeviceMemory& message) {
    Device& device = rank_.worker().backend().device();
    if (!memory_.mapping || handle_ != message.cuda_ipc_handle()) {
      memory_ = {};
      handle_ = message.cuda_ipc_handle();
      StatusOr<ForeignMemory> opened = device.OpenForeign(handle_);
      if (!opened.ok()) {
        return Status(opened.status().code(),
                      absl::StrCat("cannot open the CUDA IPC handle: ", opened.status().message(),
                                   "; it must come from a living process of this host, on a GPU that the host's first "
                                   "rank uses or can reach as a peer. Other transports need none of this"));
      }
      memory_ = *std::move(opened);
    }
    const int64_t offset = message.offset();
    if (offset < 0 || offset > memory_.bytes) {
      return Invalid("the offset ", offset, " lies outside the ", memory_.bytes, " bytes of GPU memory handed over");
    }
    return Handover{&device, static_cast<char*>(memory_.mapping.get()) + offset, memory_.bytes - offset,
                    rank_.handover_threads()};
  }

 private:
  const RankSync& rank_;
  std::string handle_;
  ForeignMemory memory_;
};

// As v1::Staging::Service, but it reads messages unparsed.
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
    return access_.Serve(*context, Right::kAdmin, [&] { return Receive(*context, *reader); });
  }

  Status Receive(const grpc::ServerContext& context, Reader& reader) const {
    std::string id;
    HandedMemory handed(rank_);
    for (grpc::ByteBuffer buffer; reader.Read(&buffer); buffer.Clear()) {
      std::vector<grpc::Slice> slices;
      if (!buffer.Dump(&slices).ok()) return absl::InternalError("gRPC gave a message that cannot be read");
      std::vector<std::string_view> pieces;
      pieces.reserve(slices.size());
      for (const grpc::Slice& slice : slices)
        pieces.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
      v1::Chunk message;
      ASSIGN_OR_RETURN(Chunk chunk, ReadChunk(pieces, message));
      id = message.push_id();
      ASSIGN_OR_RETURN(const std::shared_ptr<Inbox> inbox, rank_.FindInbox(id));
      if (message.has_device()) {
        const StatusOr<Handover> handover = handed.Open(message.device());
        if (!handover.ok()) return inbox->Fail(handover.status());
        chunk.handover = *handover;
      }
      RETURN_IF_ERROR(inbox->Accept(chunk));
    }
    if (!context.IsCancelled()) return OkStatus();
    ASSIGN_OR_RETURN(const std::shared_ptr<Inbox> inbox, rank_.FindInbox(id));
    return inbox->Fail(absl::AbortedError("a sender went away in the middle of an upload"));
  }

  const RankSync& rank_;
  const Access& access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeStagingService(const RankSync& rank, const Access& access) {
  return std::make_unique<StagingService>(rank, access);
}

}  // namespace moiety
