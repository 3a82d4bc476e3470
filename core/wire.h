// Byte encoding of messages between ranks of one build. Never stored, and never read from a client.
//
// Trivially copyable values, strings, vectors and optionals encode as they are. Any other struct lists its members:
//   static auto Fields(auto& self) { return std::tie(self.a, self.b); }
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "core/status.h"

namespace moiety::wire {

template <typename T>
concept Sequence = requires(T value) {
  value.resize(0);
  value.data();
};

template <typename T>
void Write(const T& value, std::string& out) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (Sequence<T>) {
    Write(value.size(), out);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type));
    } else {
      for (const auto& item : value) Write(item, out);
    }
  } else if constexpr (requires { value.has_value(); }) {
    Write(value.has_value(), out);
    if (value) Write(*value, out);
  } else {
    std::apply([&out](const auto&... field) { (Write(field, out), ...); }, T::Fields(value));
  }
}

inline void ReadBytes(std::string_view& in, void* out, size_t bytes) {
  MOIETY_CHECK(bytes <= in.size(), "a message between ranks is cut short");
  if (bytes > 0) std::memcpy(out, in.data(), bytes);
  in.remove_prefix(bytes);
}

template <typename T>
void Read(std::string_view& in, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    ReadBytes(in, &value, sizeof(T));
  } else if constexpr (Sequence<T>) {
    size_t size = 0;
    Read(in, size);
    value.resize(size);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      ReadBytes(in, value.data(), size * sizeof(typename T::value_type));
    } else {
      for (auto& item : value) Read(in, item);
    }
  } else if constexpr (requires { value.has_value(); }) {
    bool present = false;
    Read(in, present);
    if (present) Read(in, value.emplace());
  } else {
    std::apply([&in](auto&... field) { (Read(in, field), ...); }, T::Fields(value));
  }
}

template <typename T>
std::string Encode(const T& value) {
  std::string out;
  Write(value, out);
  return out;
}

template <typename T>
T Decode(std::string_view in) {
  T value{};
  Read(in, value);
  return value;
}

}  // namespace moiety::wire
