// Parses a Chunk message and leaves its data where it lies; protobuf would copy it.
#pragma once

#include <span>
#include <string_view>

#include "moiety/v1/weights.pb.h"
#include "runtime/sync/chunk.h"

namespace moiety {

// `pieces` are the serialised message, and `fields` gets all of it but the data. The result points into both.
StatusOr<Chunk> ReadChunk(std::span<const std::string_view> pieces, v1::Chunk& fields);

}  // namespace moiety
