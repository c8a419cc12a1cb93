#pragma once

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <type_traits>

#include "client/messages/message.h"

// Writes and reads one field of a generated message, chosen by the C++ type that holds it.
namespace mb::messages {

// The types that protobuf encodes as varints. A negative one takes all 64 bits.
template <typename T>
concept Varint = std::is_integral_v<T> || std::is_enum_v<T>;

template <Varint T>
void WriteValue(std::string& out, uint32_t number, T value) {
  protozero::pbf_writer(out).add_uint64(number, static_cast<uint64_t>(value));
}

inline void WriteValue(std::string& out, uint32_t number, const std::string& value) {
  protozero::pbf_writer(out).add_bytes(number, value);
}

inline void WriteValue(std::string& out, uint32_t number, const Message& value) {
  WriteValue(out, number, value.SerializeAsString());
}

template <typename T>
void WriteField(std::string& out, uint32_t number, const T& field) {
  if (field != T()) WriteValue(out, number, field);
}

template <typename T>
void WriteField(std::string& out, uint32_t number, const std::optional<T>& field) {
  if (field) WriteValue(out, number, *field);
}

template <typename T>
void WriteField(std::string& out, uint32_t number, const std::vector<T>& field) {
  if constexpr (Varint<T>) {
    protozero::pbf_writer(out).add_packed_uint64(number, field.begin(), field.end());
  } else {
    for (const T& item : field) WriteValue(out, number, item);
  }
}

template <typename T>
void ReadField(protozero::pbf_reader& reader, T& field) {
  using protozero::pbf_wire_type;
  if (reader.wire_type() != (Varint<T> ? pbf_wire_type::varint : pbf_wire_type::length_delimited)) {
    throw protozero::unknown_pbf_wire_type_exception();
  }
  if constexpr (Varint<T>) {
    field = static_cast<T>(reader.get_uint64());
  } else if constexpr (std::is_base_of_v<Message, T>) {
    const protozero::data_view bytes = reader.get_view();
    field.ReadFields({bytes.data(), bytes.size()});
  } else {
    field = reader.get_bytes();
  }
}

template <typename T>
void ReadField(protozero::pbf_reader& reader, std::optional<T>& field) {
  ReadField(reader, field ? *field : field.emplace());
}

template <typename T>
void ReadField(protozero::pbf_reader& reader, std::vector<T>& field) {
  if constexpr (Varint<T>) {
    if (reader.wire_type() == protozero::pbf_wire_type::length_delimited) {
      for (const uint64_t item : reader.get_packed_uint64()) field.push_back(static_cast<T>(item));
      return;
    }
  }
  ReadField(reader, field.emplace_back());
}

}  // namespace mb::messages
