// Connects to whichever socket the library chooses, and prints its path or the error.

#include <iostream>

#include "membroker/client.hpp"

int main() {
  try {
    std::cout << membroker::Client::Connect({}).info().socket << '\n';
    return 0;
  } catch (const membroker::Error& error) {
    std::cout << error.what() << '\n';
    return 1;
  }
}
