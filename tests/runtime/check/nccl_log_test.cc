#include "runtime/check/nccl_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace moiety {
namespace {

using testing::HasSubstr;

TEST(NcclLog, NamesEachConnectionsTransportOnce) {
  const std::string log = R"(n1:7:7 [0] NCCL INFO Channel 00/02 : 0 1 2 3
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM
n1:7:9 [0] NCCL INFO Channel 00 : 0[3b000] -> 2[d8000] via SHM/direct/direct
n1:7:9 [0] NCCL INFO Channel 02/1 : 0[0] -> 12[4] [send] via NET/IB/4(4)/GDRDMA/Shared
n1:7:9 [0] NCCL INFO Channel 00/0 : 15[7] -> 0[0] [receive] via NET/Socket/0
)";
  const std::vector<NcclConnection> expected = {
      {0, 1, "P2P/CUMEM"}, {0, 2, "SHM/direct"}, {0, 12, "NET/IB/GDRDMA"}, {15, 0, "NET/Socket"}};
  EXPECT_EQ(ParseNcclConnections(log), expected);
}

TEST(NcclLog, WarnsOfASlowerNetworkThanTheHostsHave) {
  EXPECT_THAT(NcclNetworkWarning({"NET/Socket"}, true), HasSubstr("NCCL_IB_DISABLE"));
  EXPECT_THAT(NcclNetworkWarning({"NET/IB"}, true), HasSubstr("GPUDirect RDMA"));
  EXPECT_EQ(NcclNetworkWarning({"NET/Socket"}, false), "");
  EXPECT_EQ(NcclNetworkWarning({"NET/IB", "NET/IB/GDRDMA"}, true), "");
  EXPECT_EQ(NcclNetworkWarning({"P2P/MNNVL"}, true), "");
  EXPECT_EQ(NcclNetworkWarning({}, true), "");
}

}  // namespace
}  // namespace moiety
