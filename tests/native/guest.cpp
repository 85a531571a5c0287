// Linked into the driver where it is the only program of an emulated PC. Its stdin and stdout
// become two disks, each a stream of packets. bochs.py is the other end.
#include <sys/io.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Packet {
  char bytes[510];
  std::uint16_t size;  // 0 until it is written
};

// The first ATA channel's ports, and their bits.
enum Port { kData = 0x1F0, kCount = 0x1F2, kAddress, kCommand = 0x1F7, kControl = 0x3F6 };
enum Command { kRead = 0x20, kWrite = 0x30 };
constexpr int kBusy = 0x80, kNoInterrupts = 2;

void wait_for_disk() {
  while (inb(kCommand) & kBusy) continue;
}

// Reads disk 0 or writes disk 1.
void transfer(Command command, std::uint32_t sector, Packet& packet) {
  if (iopl(3) != 0) std::abort();
  const std::uint32_t address = sector | (command == kRead ? 0xE0u : 0xF0u) << 24;
  for (int byte = 3; byte >= 0; --byte) outb(address >> 8 * byte, kAddress + byte);
  outb(kNoInterrupts, kControl);
  outb(1, kCount);
  outb(command, kCommand);
  wait_for_disk();
  if (command == kRead) insw(kData, &packet, sizeof packet / 2);
  if (command == kWrite) outsw(kData, &packet, sizeof packet / 2);
  wait_for_disk();
}

ssize_t receive(void*, char* to, size_t) {
  static std::uint32_t sector;
  Packet packet{};
  while (packet.size == 0) transfer(kRead, sector, packet);
  transfer(kRead, sector++, packet);  // the first sight may have been of half a write
  std::memcpy(to, packet.bytes, packet.size);
  return packet.size;
}

ssize_t send(void*, const char* from, size_t size) {
  static std::uint32_t sector;
  Packet packet{};
  for (size_t done = 0; done < size; done += packet.size) {
    packet.size = std::min(size - done, sizeof packet.bytes);
    std::memcpy(packet.bytes, from + done, packet.size);
    transfer(kWrite, sector++, packet);
  }
  return size;
}

__attribute__((constructor)) void connect_streams() {
  stdin = fopencookie(nullptr, "r", {receive, nullptr, nullptr, nullptr});
  stdout = fopencookie(nullptr, "w", {nullptr, send, nullptr, nullptr});
}

}  // namespace
