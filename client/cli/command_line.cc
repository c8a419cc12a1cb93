#include "client/cli/command_line.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/output.h"
#include "client/cli/doctor/doctor.h"
#include "client/cli/help.h"
#include "client/cli/rpc/gpu_visibility.h"
#include "client/cli/run/own_daemon.h"
#include "client/cli/run/shim_environment.h"
#include "client/cli/workloads/replay.h"
#include "common/base/device_list.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::cli {
namespace {

constexpr const char* kAboutWait =
    "How long to wait for memory; default 5m, and no limit for a turn";
constexpr const char* kAboutSlurmSettings =
    "The shards' settings; default /etc/membroker/slurm.toml";

// Adds an option that takes a value. The value is stored as text, so that the command itself parses
// it and words any error.
CLI::Option* AddValue(CLI::App* command, const char* name, const char* type, Flag& value,
                      const char* about) {
  const auto take = [name, &value](const CLI::results_t& given) {
    if (value || given.size() > 1) throw CLI::ValidationError(name, "given twice; keep one");
    value = given.front();
    return true;
  };
  return command->add_option(name, take, about)->type_name(type)->take_all();
}

class CommandLine {
 public:
  CommandLine() {
    program_.footer(help::kProgram);
    program_.get_formatter()->column_width(28);
    program_.set_version_flag("--version", "membroker " MEMBROKER_VERSION, "Print the version");
    AddSocket(&program_);
    AddRun();
    AddEnv();
    AddStatus();
    AddTop();
    AddDomain();
    AddListeners();
    AddContainer();
    AddSlurm();
    AddHold();
    AddBuffer();
    AddEvents();
    AddWhyAndEvict();
    AddSuspendAndResume();
    AddReplay();
    AddDoctor();
    AddDemo();
    AddHidden();
  }

  absl::Status Run(int argc, const char* const* argv) {
    absl::Status status = ParseAndRun(argc, argv);
    if (!status.ok() && Chosen() == container_args_) KeepContainerFromStarting();
    return status;
  }

 private:
  using Action = std::function<absl::Status()>;

  absl::Status ParseAndRun(int argc, const char* const* argv) {
    try {
      program_.parse(SplitOffCommand(argc, argv), argv);
    } catch (const CLI::CallForHelp&) {
      return Print(program_.help());
    } catch (const CLI::CallForVersion& version) {
      return Print(absl::StrCat(version.what(), "\n"));
    } catch (const CLI::ParseError& error) {
      return BadUsage(error.what());
    }
    if (socket_ == "") return BadUsage("--socket '' is not a path");
    // These commands take every device unless one is named.
    for (Flag* device : {&top_.device, &events_.device, &doctor_.device}) {
      if (*device && MeansAllDevices(**device)) device->reset();
    }
    const auto action = actions_.find(Chosen());
    if (action == actions_.end()) return BadUsage("name a command");
    RecoverJobVariables();
    if (NeedsRunningDaemon()) MB_RETURN_IF_ERROR(StartOwnDaemonIfExited(socket()));
    return action->second();
  }

  std::string socket() const { return socket_.value_or(""); }

  // `run` and `env` see to their daemon themselves, and Slurm's jobs use only the node's.
  bool NeedsRunningDaemon() const {
    const std::string& name = Chosen()->get_name();
    const bool hidden = Chosen()->get_group().empty();
    return !hidden && name != "run" && name != "env" && name != "demo" && name != "task-prolog" &&
           !events_.file;
  }

  // Moves the words after the "--" of `run` to `command_`, since they belong to the user's program.
  // Returns the number of arguments that are left for CLI11 to parse.
  int SplitOffCommand(int argc, const char* const* argv) {
    const std::vector<std::string> words(argv, argv + argc);
    const auto dashes = std::find(words.begin(), words.end(), "--");
    auto name = words.begin() + 1;
    while (name < dashes && name->starts_with("--socket")) {
      name += *name == "--socket" && name + 1 < dashes ? 2 : 1;
    }
    if (name >= dashes || *name != "run" || dashes == words.end()) return argc;
    command_.assign(dashes + 1, words.end());
    return static_cast<int>(dashes - words.begin());
  }

  const CLI::App* Chosen() const {
    const CLI::App* command = &program_;
    while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
    return command;
  }

  absl::Status BadUsage(const std::string& problem) const {
    std::string words;
    for (const CLI::App* at = Chosen(); at != nullptr; at = at->get_parent()) {
      words = absl::StrCat(at->get_name(), " ", words);
    }
    return absl::InvalidArgumentError(absl::StrCat(problem, "; see `", words, "--help`"));
  }

  void AddSocket(CLI::App* command) {
    AddValue(command, "--socket", "PATH", socket_,
             "The daemon's socket; default $MEMBROKER_SOCKET, else the usual one");
  }

  // A command without an action only groups others.
  CLI::App* AddCommand(CLI::App* parent, const char* name, const char* about, const char* examples,
                       Action action) {
    parent->require_subcommand(0, 1);
    CLI::App* command = parent->add_subcommand(name, about);
    command->footer(examples);
    AddSocket(command);
    if (action) actions_.emplace(command, std::move(action));
    return command;
  }

  void AddRun() {
    CLI::App* run = AddCommand(&program_, "run", "Run an unmodified program under the broker",
                               help::kRun, [this] {
                                 if (command_.empty() || !Chosen()->remaining().empty())
                                   return BadRunUsage();
                                 return RunCommand(socket(), run_, command_);
                               });
    run->allow_extras();
    AddValue(run, "--name", "NAME", run_.name,
             "The job's name, which every user sees; default its script");
    AddValue(run, "--domain", "NAME", run_.domain,
             "The domain to run in; default the enclosing job, else yours");
    AddValue(run, "--device", "LIST|auto", run_.device,
             "Indexes from status, UUIDs or all; auto is the GPU with the most room");
    AddValue(run, "--min", "SIZE", run_.min, "The guarantee on each device; default 0");
    AddValue(run, "--max", "SIZE", run_.max, "The cap on each device; default none");
    AddValue(run, "--peak", "SIZE", run_.peak,
             "The most that it expects to need at once; not a cap");
    AddValue(run, "--priority", "N", run_.priority,
             "Higher goes first; default that of its domain");
    AddValue(run, "--wait", "TIME", run_.wait, kAboutWait);
    run->add_flag("--no-spill", run_.no_spill, "Never move the job's memory to the host");
    run->add_flag("--quiet", run_.quiet, "Print nothing about waits, and no summary at exit");
  }

  absl::Status BadRunUsage() const {
    const std::vector<std::string> extras = Chosen()->remaining();
    const std::string remedy = "put the command after --, as in `membroker run -- python train.py`";
    return BadUsage(extras.empty() ? remedy
                                   : Quote(extras.front()) + " is not an option; " + remedy);
  }

  void AddEnv() {
    CLI::App* env =
        AddCommand(&program_, "env", "Print the exports that put a shell under the broker",
                   help::kEnv, [this] { return PrintExports(socket(), run_.domain, run_.wait); });
    AddValue(env, "--domain", "NAME", run_.domain,
             "The domain to run in; default the enclosing job, else yours");
    AddValue(env, "--wait", "TIME", run_.wait, kAboutWait);
  }

  void AddStatus() {
    AddCommand(&program_, "status", "Show who holds memory, and who waits for it", help::kStatus,
               [this] { return ShowStatus(socket(), json_); })
        ->add_flag("--json", json_, "Print one JSON object with every figure");
  }

  void AddTop() {
    CLI::App* top = AddCommand(&program_, "top", "Watch who holds memory, live", help::kTop,
                               [this] { return Top(socket(), top_); });
    AddValue(top, "--device", "N", top_.device, "Show only this index or UUID; default all");
    AddValue(top, "--interval", "TIME", top_.interval, "Between updates, from 100ms; default 1s");
    top->add_flag("--once", top_.once,
                  "Print every row once and exit, as when the output is a pipe");
  }

  void AddDomain() {
    CLI::App* domain = AddCommand(&program_, "domain", "Set, list, remove, freeze or thaw domains",
                                  help::kDomain, nullptr);
    const auto add_named = [&](const char* name, const char* about, const char* examples,
                               Action action) {
      CLI::App* command = AddCommand(domain, name, about, examples, std::move(action));
      AddValue(command, "NAME", "", name_, "The domain, such as vision/train")->required();
      return command;
    };
    AddSettings(add_named("set", "Create a domain, or change its settings", help::kDomainSet,
                          [this] { return SetDomain(socket(), *name_, domain_); }));
    AddCommand(domain, "list", "List every domain with its settings", help::kDomainList, [this] {
      return ListDomains(socket(), json_);
    })->add_flag("--json", json_, "Print one JSON object with every setting");
    add_named("rm", "Remove a domain that has no clients, children or buffers", help::kDomainRemove,
              [this] { return RemoveDomain(socket(), *name_); });
    add_named("freeze", "Refuse new memory to a domain and its children", help::kDomainFreeze,
              [this] { return FreezeDomain(socket(), *name_, true); });
    add_named("thaw", "Let a frozen domain allocate again", help::kDomainThaw,
              [this] { return FreezeDomain(socket(), *name_, false); });
  }

  void AddSettings(CLI::App* set) {
    AddValue(set, "--min", "SIZE", domain_.min, "The guarantee on each device; default 0");
    AddValue(set, "--max", "SIZE", domain_.max, "The cap on each device; default unlimited");
    AddValue(set, "--priority", "N", domain_.priority, "Higher goes first; default 0");
    AddValue(set, "--kind", "KIND", domain_.kind, "query (default) or cache");
    AddValue(set, "--devices", "LIST", domain_.devices, "Indexes or UUIDs, or all (default)");
    AddValue(set, "--users", "LIST", domain_.users,
             "Who may join it, by name or number; '' is nobody");
    AddValue(set, "--groups", "LIST", domain_.groups, "Groups whose members may join it");
    set->add_flag("--anyone", domain_.anyone, "Let every user join it, as in a new domain");
    set->add_flag("--as-default", domain_.as_default,
                  "Its users and groups join it when they name no domain");
    set->add_flag("--not-as-default", domain_.not_as_default, "Undo --as-default");
    AddValue(set, "--pool", "POLICY", domain_.pool, "best-fit (default), first-fit or direct");
    AddValue(set, "--max-cached-bytes", "SIZE", domain_.max_cached_bytes,
             "Idle memory that the pool keeps; default 512MiB");
    AddValue(set, "--max-cached-buffers", "N", domain_.max_cached_buffers,
             "Idle segments that the pool keeps; default 128");
    AddValue(set, "--max-size-buckets", "N", domain_.max_size_buckets,
             "Different sizes that a best-fit pool keeps; default 64");
    AddValue(set, "--reclaim-at", "SIZE", domain_.reclaim_at,
             "A direct pool frees idle memory to stay below this; default unlimited");
  }

  void AddListeners() {
    CLI::App* listener =
        AddCommand(&program_, "listener", "Add, list or remove sockets that serve one domain",
                   help::kListener, nullptr);
    const auto add_named = [&](const char* name, const char* about, const char* examples,
                               Action action) {
      CLI::App* command = AddCommand(listener, name, about, examples, std::move(action));
      AddValue(command, "DOMAIN", "", name_, "The domain that it serves")->required();
      AddValue(command, "--folder", "DIR", file_,
               "Its folder; default one beside the daemon's socket");
    };
    add_named("add", "Open a socket that serves one domain, and print its path", help::kListenerAdd,
              [this] { return AddListener(socket(), *name_, file_); });
    AddCommand(listener, "list", "List the listeners", help::kListenerList, [this] {
      return ListListeners(socket(), json_);
    })->add_flag("--json", json_, "Print one JSON object");
    add_named("rm", "Close a listener and its connections", help::kListenerRemove,
              [this] { return RemoveListener(socket(), *name_, file_); });
  }

  void AddContainer() {
    CLI::App* container =
        AddCommand(&program_, "container", "Run a Docker or Podman container under the broker",
                   help::kContainer, nullptr);
    CLI::App* args = AddCommand(
        container, "args", "Print the arguments for docker run or podman run", help::kContainerArgs,
        [this] { return PrintContainerArguments(socket(), name_, container_); });
    AddValue(args, "NAME", "", name_, "Its domain is containers/NAME; default the enclosing job");
    AddValue(args, "--max", "SIZE", container_.max, "The cap on each device");
    AddValue(args, "--min", "SIZE", container_.min, "The guarantee on each device; default 0");
    AddValue(args, "--priority", "N", container_.priority, "Higher goes first; default 0");
    AddValue(args, "--devices", "LIST", container_.devices, "Indexes or UUIDs, or all (default)");
    container_args_ = args;
    CLI::App* remove =
        AddCommand(container, "rm", "Remove a container's domain and socket",
                   help::kContainerRemove, [this] { return RemoveContainer(socket(), *name_); });
    AddValue(remove, "NAME", "", name_, "As it was given to args")->required();
  }

  void AddSlurm() {
    CLI::App* slurm = AddCommand(
        &program_, "slurm", "Hold Slurm's jobs to the size of their shards", help::kSlurm, nullptr);
    CLI::App* config =
        AddCommand(slurm, "config", "Print this node's lines for gres.conf and slurm.conf",
                   help::kSlurmConfig, [this] { return PrintSlurmConfig(socket(), slurm_); });
    AddValue(config, "--shards", "N", slurm_.shards, "On each GPU; default as many as fit");
    CLI::App* prolog =
        AddCommand(slurm, "task-prolog", "Put a task under the broker; Slurm runs this",
                   help::kSlurmTaskProlog, [this] { return RunTaskProlog(socket(), slurm_); });
    for (CLI::App* command : {config, prolog}) {
      AddValue(command, "--settings", "FILE", slurm_.settings, kAboutSlurmSettings);
    }
  }

  void AddHold() {
    CLI::App* hold =
        AddCommand(&program_, "hold", "Allocate memory and keep it, to try out limits", help::kHold,
                   [this] { return Hold(socket(), *name_, *size_, hold_); });
    AddValue(hold, "--domain", "NAME", name_, "The domain to charge")->required();
    AddValue(hold, "--size", "SIZE", size_, "How much to hold")->required();
    AddValue(hold, "--device", "N", hold_.device, "An index from status, or a UUID; default 0");
    AddValue(hold, "--wait", "TIME", hold_.wait, "How long to wait for memory; default 0");
    AddValue(hold, "--peak", "SIZE", hold_.peak,
             "The peak to declare, as for run; at least --size");
    AddValue(hold, "--for", "TIME", hold_.duration, "How long to hold; default until signalled");
  }

  void AddBuffer() {
    CLI::App* buffer = AddCommand(&program_, "buffer", "Put, get, list or remove shared buffers",
                                  help::kBuffer, nullptr);
    const auto add_named = [&](const char* name, const char* about, const char* examples,
                               Action action) {
      CLI::App* command = AddCommand(buffer, name, about, examples, std::move(action));
      AddValue(command, "NAME", "", name_, "The buffer's name")->required();
      return command;
    };
    CLI::App* put = add_named("put", "Copy a file into a new buffer, and keep it", help::kBufferPut,
                              [this] { return PutBuffer(socket(), *name_, *file_, buffer_); });
    AddValue(put, "FILE", "", file_, "The file to read, or - for standard input")->required();
    AddValue(put, "--domain", "NAME", buffer_.domain,
             "The domain to charge; default the enclosing job, else yours");
    AddValue(put, "--device", "N", buffer_.device, "An index from status, or a UUID; default 0");
    AddValue(put, "--wait", "TIME", buffer_.wait, "How long to wait for memory; default 0");
    put->add_flag("--public", buffer_.is_public, "Let the domain's other users open it");
    CLI::App* get = add_named("get", "Copy a buffer to a file", help::kBufferGet,
                              [this] { return GetBuffer(socket(), *name_, *file_, buffer_); });
    AddValue(get, "FILE", "", file_, "The file to write, or - for standard output")->required();
    AddValue(get, "--wait", "TIME", buffer_.wait, "How long to wait until it is filled; default 0");
    AddValue(get, "--owner", "USER", buffer_.owner, "Whose public buffer to get; default your own");
    AddCommand(buffer, "list", "List the buffers that you may open", help::kBufferList, [this] {
      return ListBuffers(socket(), json_);
    })->add_flag("--json", json_, "Print one JSON object with every figure");
    CLI::App* remove = add_named("rm", "Remove a buffer", help::kBufferRemove,
                                 [this] { return RemoveBuffer(socket(), *name_, buffer_); });
    AddValue(remove, "--owner", "USER", buffer_.owner, "For operators: whose buffer to remove");
  }

  void AddEvents() {
    CLI::App* events = AddCommand(&program_, "events", "List past refusals, or all activity",
                                  help::kEvents, [this] { return ShowEvents(socket(), events_); });
    AddValue(events, "--ring", "RING", events_.ring, "failures (default) or activity");
    AddValue(events, "--device", "N", events_.device,
             "An index or a UUID; default all, or 0 for one record or the bounds");
    AddValue(events, "--since", "SEQ", events_.since, "Start at this sequence number");
    AddValue(events, "--domain", "NAME", events_.domain,
             "Only this job, or this domain and its children");
    AddValue(events, "--pid", "PID", events_.pid, "Only this process");
    AddValue(events, "--after", "WHEN", events_.after, "Only records from this time on");
    AddValue(events, "--before", "WHEN", events_.before, "Only records before this time");
    events->add_flag("--follow", events_.follow, "Keep printing new records");
    AddValue(events, "--sequence", "SEQ", events_.sequence,
             "Print one record, or why there is none");
    events->add_flag("--bounds", events_.bounds, "Print which sequence numbers the ring has");
    AddValue(events, "--file", "FILE", events_.file, "Read a ring file, with no daemon");
    events->add_flag("--json", events_.json, "Print one JSON object a line");
    AddValue(events, "--trace", "FILE", events_.trace,
             "Write both rings as a trace for Perfetto; - is standard output");
  }

  void AddWhyAndEvict() {
    CLI::App* why = AddCommand(&program_, "why", "Explain a wait, or the latest refusal",
                               help::kWhy, [this] { return Why(socket(), name_); });
    AddValue(why, "WHO", "", name_, "A job, a pid, or a domain with its children; default anyone");
    CLI::App* evict =
        AddCommand(&program_, "evict", "End a job, a process, or all processes of a domain",
                   help::kEvict, [this] { return Evict(socket(), *name_); });
    AddValue(evict, "WHO", "", name_, "A job, a pid, or a domain with its children")->required();
  }

  void AddSuspendAndResume() {
    CLI::App* suspend =
        AddCommand(&program_, "suspend", "Move a job's GPU memory to the host, and keep it there",
                   help::kSuspend, [this] { return Suspend(socket(), *name_); });
    AddValue(suspend, "JOB", "", name_, "A job, or a pid")->required();
    CLI::App* resume = AddCommand(&program_, "resume", "Let a suspended job use the GPU again",
                                  help::kResume, [this] { return Resume(socket(), *name_); });
    AddValue(resume, "JOB", "", name_, "A job, or a pid")->required();
  }

  void AddReplay() {
    CLI::App* replay = AddCommand(
        &program_, "replay", "Replay recorded allocations, to see how much memory they take",
        help::kReplay, [this] { return Replay(socket(), *name_, replay_); });
    AddValue(replay, "TRACE", "", name_, "membroker's CSV, RMM's log, or a PyTorch memory snapshot")
        ->required();
    AddValue(replay, "--domain", "NAME", replay_.domain,
             "The domain to charge; default the enclosing job, else yours");
    AddValue(replay, "--device", "N", replay_.device,
             "An index from status, or a UUID; default the first visible");
    AddValue(replay, "--repeat", "N", replay_.repeat, "How often, on the same heap; default 1");
    AddValue(replay, "--snapshot-device", "N", replay_.snapshot_device,
             "The snapshot's GPU; default the busiest");
    replay->add_flag("--json", replay_.json, "Print one JSON object");
  }

  void AddDoctor() {
    CLI::App* doctor = AddCommand(&program_, "doctor", "Check the set-up, and say how to mend it",
                                  help::kDoctor, [this] { return Doctor(socket(), doctor_); });
    AddValue(doctor, "--domain", "NAME", doctor_.domain,
             "The domain to try; default the enclosing job, else yours");
    AddValue(doctor, "--device", "N", doctor_.device,
             "An index from status, or a UUID; default all that you can use");
    AddValue(doctor, "--timeout", "TIME", doctor_.timeout, "For each check; default 30s");
    AddValue(doctor, "--slurm-settings", "FILE", doctor_.slurm_settings, kAboutSlurmSettings);
  }

  void AddDemo() {
    CLI::App* demo = AddCommand(
        &program_, "demo", "Show programs sharing a GPU, under a private daemon", help::kDemo,
        [this] { return demo_server_ ? DemoServer(socket()) : Demo(backing_); });
    demo->add_option("--backing", backing_, "How its daemon shares memory (default: auto)")
        ->type_name("auto|ipc|vmm");
    demo->get_option("--socket")->group("");
    demo->add_flag("--play-server", demo_server_)->group("");
  }

  // The commands that membroker's own code runs.
  void AddHidden() {
    AddCommand(&program_, "start-own-daemon", "", "", [this] {
      return StartOwnDaemon(socket());
    })->group("");
    AddCommand(&program_, kListGpusCommand, "", "", PrintGpuUuids)->group("");
  }

  CLI::App program_{"Shares a node's GPU memory between processes, through membrokerd.",
                    "membroker"};
  std::map<const CLI::App*, Action> actions_;
  const CLI::App* container_args_ = nullptr;

  Flag socket_;
  Flag name_;
  Flag size_;
  bool json_ = false;
  bool demo_server_ = false;
  std::string backing_ = "auto";
  TopFlags top_;
  DomainFlags domain_;
  HoldFlags hold_;
  Flag file_;
  BufferFlags buffer_;
  RunFlags run_;
  ContainerFlags container_;
  SlurmFlags slurm_;
  ReplayFlags replay_;
  DoctorFlags doctor_;
  std::vector<std::string> command_;
  EventsFlags events_;
};

}  // namespace

absl::Status RunCommandLine(int argc, const char* const* argv) {
  return CommandLine().Run(argc, argv);
}

}  // namespace mb::cli
