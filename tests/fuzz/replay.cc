// Runs a target without libFuzzer, on each file of a folder.

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "tests/fuzz/target.h"

int main(int argc, char** argv) {
  mb::fuzz::Require(argc == 2, "the only argument is a folder of inputs");
  size_t inputs = 0;
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    std::cout << entry.path().filename().string() << '\n' << std::flush;
    std::ostringstream bytes;
    bytes << std::ifstream(entry.path(), std::ios::binary).rdbuf();
    mb::fuzz::Try(bytes.str());
    ++inputs;
  }
  mb::fuzz::Require(inputs > 0, "the folder has inputs");
}
