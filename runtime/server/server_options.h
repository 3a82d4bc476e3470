// The flags of "moiety serve" that say where it listens and who may call it.
#pragma once

#include <string>

namespace moiety {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 50051;  // 0 picks a free one.
  std::string ready_file;
  std::string api_key_file;
  std::string admin_key_file;
  bool insecure = false;  // Listen beyond loopback without keys.
  std::string ssl_certfile;
  std::string ssl_keyfile;
  std::string ssl_ca_certs;  // Clients must show a certificate that one of these has signed.
};

}  // namespace moiety
