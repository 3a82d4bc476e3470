// What `moiety check` prints. Rank 0 writes each line as soon as it is known, so a hang shows how far the check got.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "parallel/world.h"

namespace moiety {

// One line of the table.
struct CheckRow {
  std::string what;
  std::string path;             // What carried the data.
  double seconds = 0;           // Left blank if 0, like the next.
  double bytes_per_second = 0;  // That one rank or host sends.
};

class CheckReport {
 public:
  CheckReport(World& world, std::ostream& out) : world_(world), out_(out) {}

  void Line(const std::string& text);
  void StartTable();
  // Prints a row that says more about the one before.
  void Detail(const CheckRow& row) { Print(row, ""); }
  // Collective. Prints rank 0's `row`, and notes a fault unless every rank's `outcome` is OK.
  void Add(const CheckRow& row, const Status& outcome = OkStatus());

  // Collective. Lists the faults, and the warnings that rank 0 has logged. Returns an error on every rank if there are
  // any.
  Status Finish();

 private:
  void Print(const CheckRow& row, const char* outcome);

  World& world_;
  std::ostream& out_;
  std::vector<std::string> faults_;
};

// As "12.5 GB/s".
std::string RateText(double bytes_per_second);

}  // namespace moiety
