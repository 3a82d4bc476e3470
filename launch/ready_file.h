// The ready file, through which clients and scripts learn the address of a running engine.
//
// FILE holds "host:port" and nothing else, for scripts. FILE.instance holds the engine's instance id, so that a client
// can tell a stale address from its engine's. The engine keeps a lock on FILE.instance, which the kernel releases if it
// crashes, so that a second engine can tell a live ready file from a stale one, on a shared file system too.
#pragma once

#include <memory>
#include <string>

#include "core/status.h"

namespace moiety {

class ReadyFile {
 public:
  // Takes `path` for this engine and removes a stale file there. Refuses one that belongs to a live engine, and any
  // file that is not a ready file.
  static StatusOr<std::unique_ptr<ReadyFile>> Claim(const std::string& path, const std::string& instance_id);
  ReadyFile(std::string path, const std::string& instance_id);
  ReadyFile(const ReadyFile&) = delete;
  ReadyFile& operator=(const ReadyFile&) = delete;
  // Removes both files, if they are still this engine's.
  ~ReadyFile();

  Status Announce(const std::string& address);

 private:
  Status Lock();
  Status WriteInstance() const;

  std::string path_;
  std::string instance_path_;
  std::string instance_line_;
  int instance_file_ = -1;
  bool locked_ = false;  // Stays false on a file system without locks.
};

}  // namespace moiety
