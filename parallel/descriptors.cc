// Each rank binds a datagram socket to a random abstract name. Any local user can write to such a socket, so a message
// counts only if it has the receiver's secret, which the ranks tell each other through the World.
#include "parallel/descriptors.h"

#include <absl/cleanup/cleanup.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <random>

#include "core/wire.h"

namespace moiety {
namespace {

struct Mailbox {
  uint64_t name = 0;
  uint64_t secret = 0;
};

struct Letter {
  uint64_t secret = 0;
  int64_t member = 0;
};

// A letter and one descriptor, in the form that sendmsg and recvmsg take.
struct Envelope {
  Envelope() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = CMSG_LEN(sizeof(int));  // Without padding, which a second descriptor would fit.
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  Letter letter;
  iovec body{&letter, sizeof(letter)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};
};

uint64_t RandomNumber() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

sockaddr_un AddressOf(const Mailbox& mailbox) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(absl::StrCat("moiety-", mailbox.name), address.sun_path + 1);
  return address;
}

Status Listen(int socket, const Mailbox& mailbox, double timeout_seconds) {
  const sockaddr_un address = AddressOf(mailbox);
  const timeval timeout{.tv_sec = static_cast<time_t>(std::ceil(timeout_seconds))};
  if (socket < 0 || bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) != 0 ||
      setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) != 0) {
    return ErrnoError("cannot open a local socket");
  }
  return OkStatus();
}

Status Send(int socket, const Mailbox& to, int member, int descriptor) {
  sockaddr_un address = AddressOf(to);
  Envelope envelope;
  envelope.letter = {to.secret, member};
  envelope.header.msg_name = &address;
  envelope.header.msg_namelen = sizeof(address);
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &envelope.header, 0)) < 0)
    return ErrnoError("cannot reach another rank's local socket");
  return OkStatus();
}

Status Receive(int socket, const Mailbox& mine, absl::FunctionRef<Status(int, int)> use) {
  while (true) {
    Envelope envelope;
    if (TEMP_FAILURE_RETRY(recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC)) < 0)
      return ErrnoError("nothing came from another rank's local socket");
    const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    int descriptor = -1;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
    const absl::Cleanup closer = [descriptor] { close(descriptor); };
    if (envelope.letter.secret == mine.secret) return use(static_cast<int>(envelope.letter.member), descriptor);
  }
}

}  // namespace

Status ShareDescriptor(World& world, const std::vector<int>& members, int descriptor,
                       absl::FunctionRef<Status(int, int)> use) {
  const Mailbox mine{RandomNumber(), RandomNumber()};
  const int own = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup closer = [own] { close(own); };
  RETURN_IF_ERROR(world.Agree(Listen(own, mine, world.timeout_seconds())));
  const std::vector<std::string> mailboxes = world.AllGather(wire::Encode(mine));
  const auto member = static_cast<int>(std::ranges::find(members, world.rank()) - members.begin());
  // One message at a time, since a socket queues only a few. All agree after each half, so none waits for a rank that
  // has failed.
  for (size_t distance = 1; distance < members.size(); ++distance) {
    const auto to = wire::Decode<Mailbox>(mailboxes[members[(member + distance) % members.size()]]);
    RETURN_IF_ERROR(world.Agree(Send(own, to, member, descriptor)));
    RETURN_IF_ERROR(world.Agree(Receive(own, mine, use)));
  }
  return OkStatus();
}

}  // namespace moiety
