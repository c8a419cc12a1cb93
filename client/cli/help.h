#pragma once

// The notes and examples that --help prints below each command's options. The man pages are made
// from them too.
namespace mb::cli::help {

inline constexpr const char* kProgram = R"(Examples:
  membroker run -- python app.py              Share a GPU, with no change to the program
  membroker status                            See who holds what
  membroker why                               Explain a wait, or the latest refusal
  membroker domain set training --max 40GiB   Cap a group of jobs
  membroker demo                              See it work, with a private daemon

A job is what `run` starts. A domain is a named account that jobs run in. Either may
have a max, which is a cap, and a min, which is a guarantee. To spill is to move a
job's memory to the host, and to restore is to bring it back.

Sizes: 512MiB, 4Gi, 4G (binary); 4GB (decimal); 25% (of the device); unlimited.
Times: 250ms, 30s, 5m, 1h30m, 1d; unlimited.
Exit codes: 0 done, 1 failed, 2 bad usage, 3 refused for lack of memory, 4 no daemon.)";

inline constexpr const char* kRun =
    R"(The command follows "--". All of its processes share one job, and `run` exits as it
does. If the node has no daemon and none is named, `run` starts your own.

No option is needed. When the GPU is full, an allocation waits while idle jobs are
spilled to the host, and busy jobs that do not fit together take turns. A process
that sees several GPUs cannot be spilled, so choose one with --device.

A name has up to 32 letters, digits, dots, underscores and hyphens. The default is
the script, module or program, and never one of its arguments.

Three things differ from running the command directly. SIGSTOP to the pid of `run`
stops only `run`: send it to the process group, or send SIGTSTP. At the head of a
pipeline, a command that makes its own process group cannot read the terminal: put
`timeout` before `membroker run`, not after it. After bash's `fg` of a running job,
the command gets the terminal only when it first uses it: if it ignores SIGTTIN,
press Ctrl-Z and type `fg` again.

Examples:
  membroker run -- python train.py
  membroker run --name api --min 2G --peak 30G -- python serve.py
  membroker run --device auto --max 25% --domain vision -- ./render)";

inline constexpr const char* kEnv =
    R"help(The exports are for a POSIX shell. No job is made, so only the domain's limits apply.
On a node without a daemon it starts your own, and the shell's programs start that
again when it has exited. If any other daemon does not answer, `env` prints the exports
and exits 4, so that a login during a restart does not escape the broker. A program
that the shell starts with `env -i` does escape it; one under `run` does not.

Examples:
  membroker env
  eval "$(membroker env --domain notebooks --wait 30s)")help";

inline constexpr const char* kStatus =
    R"(IN USE and CACHE add up to what a job holds on the GPU. CACHE is the part that it has
freed but its framework keeps. SPILLED is on the host. LENT is cache that it gave up for
others, and may take back. UNMANAGED counts against no limit, and is mostly CUDA contexts.

A domain's POOLED is idle memory that the daemon keeps for reuse, and its ROOM is the
largest request that would be granted now. An unused device after the first gets one line.

Examples:
  membroker status
  membroker status --json | jq '.devices[0].clients[] | {pid, held_bytes}')";

inline constexpr const char* kTop =
    R"(Keys: left and right choose a device; d, c, w and f show all domains, holders, waiters or
refusals, and go back; up, down, page up and page down scroll; q quits.

A domain's bar is a share of its max, or else of the budget, and | marks a min that it has
not reached. > marks the chosen device, and ! an unhealthy one. If the daemon stops
answering, the last figures stay under a warning. NO_COLOR=1 turns colour off.

Examples:
  membroker top
  membroker top --device 1 --interval 250ms
  membroker top --once)";

inline constexpr const char* kDomain = R"(Examples:
  membroker domain set vision/train --min 4GiB --max 25%
  membroker domain list)";

inline constexpr const char* kDomainSet =
    R"(Missing ancestors are created too. A setting that is not given stays as it is.
A change that cannot hold is refused whole. Lowering a max takes no memory away.
Jobs whose min no longer fits go on without it.

Examples:
  membroker domain set serving --min 10GiB --max 40GiB --priority 10
  membroker domain set vision/train --max 25% --devices 0,1
  membroker domain set etl --pool direct --reclaim-at 8GiB
  membroker domain set vision --max 50% --groups vision --as-default
  membroker domain set serving --users triton --groups ops
  membroker domain set serving --max unlimited --devices all --anyone)";

inline constexpr const char* kDomainList =
    R"(NOTES shows the settings that override the configuration file, and those that are
dormant: they cannot apply now, as when their device is absent.

Examples:
  membroker domain list
  membroker domain list --json | jq -r '.domains[].name')";

inline constexpr const char* kDomainRemove = R"(Examples:
  membroker domain rm vision/train)";

inline constexpr const char* kDomainFreeze = R"(Its jobs keep what they hold, and may free it.

Examples:
  membroker domain freeze vision)";

inline constexpr const char* kDomainThaw = R"(Examples:
  membroker domain thaw vision)";

inline constexpr const char* kListener =
    R"(A listener is a socket in a folder of its own, such as a container gets. Whoever can
reach it is held to its domain, even as root.

Examples:
  membroker listener add serving
  membroker listener list)";

inline constexpr const char* kListenerAdd =
    R"(Mount the socket's folder in the container, and set MEMBROKER_SOCKET there.

Examples:
  membroker listener add serving
  membroker listener add serving --folder /srv/private/triton)";

inline constexpr const char* kListenerList = R"(Examples:
  membroker listener list
  membroker listener list --json | jq -r '.listeners[].folder')";

inline constexpr const char* kListenerRemove =
    R"(Its clients keep their memory, and stay charged until they die.

Examples:
  membroker listener rm serving)";

inline constexpr const char* kContainer = R"help(Examples:
  docker run --gpus all $(membroker container args web --max 8G) IMAGE
  membroker container rm web)help";

inline constexpr const char* kContainerArgs =
    R"help(With a NAME, which needs an operator, the container gets a domain and a socket of its
own. They last until `container rm`. Without one it joins the enclosing job. After a
failure the output is an option that no runtime knows, so nothing starts uncapped.

Examples:
  membroker container args web --max 8G
  docker run --gpus device=1 $(membroker container args api --min 4G --max 8G --devices 1) IMAGE
  membroker run --max 8G -- sh -c 'podman run --device nvidia.com/gpu=all $(membroker container args) IMAGE')help";

inline constexpr const char* kContainerRemove = R"(Examples:
  membroker container rm web)";

inline constexpr const char* kSlurm =
    R"(Once a node is set up, `srun --gres=shard:8 COMMAND` is held to 8 GiB of one GPU.

Examples:
  membroker slurm config
  membroker doctor)";

inline constexpr const char* kSlurmConfig =
    R"(A GPU gets as many shards as it has room to guarantee. `membroker doctor` checks the
lines once they are in place.

Examples:
  membroker slurm config
  membroker slurm config --shards 40)";

inline constexpr const char* kSlurmTaskProlog =
    R"(The TaskProlog that `slurm config` names runs this. It prints the changes to the
task's environment, and leaves a job without shards alone.

Examples:
  membroker slurm task-prolog --settings /etc/slurm/membroker.toml)";

inline constexpr const char* kHold =
    R"(Allocates, writes a pattern and prints a line that starts with "held". After --for,
or on SIGINT, SIGTERM or SIGHUP, it verifies the pattern, frees the memory and exits 0.
It exits 1 if the pattern has changed, or if the signal comes while it still waits.

The size is charged in multiples of 2 MiB. On the host backend the pattern covers only
the first 64 MiB and a page of each further 2 MiB, so the size may exceed the node's RAM.

Examples:
  membroker hold --domain default --size 1GiB --for 10s
  membroker hold --domain training --size 25% --device 1 --wait 5m)";

inline constexpr const char* kBuffer =
    R"(A shared buffer is one copy of some data, which your processes map by its name. Each user
has names of their own. Others can open a buffer only if it is public and they name its owner.

Examples:
  membroker buffer put index faiss.bin --domain serving
  membroker buffer list)";

inline constexpr const char* kBufferPut =
    R"(The buffer stays until it is removed or, in a cache domain, evicted.

Examples:
  membroker buffer put index faiss.bin --domain serving
  membroker buffer put vocabulary words.bin --public
  zstdcat table.zst | membroker buffer put table - --domain etl --device 1 --wait 1m)";

inline constexpr const char* kBufferGet =
    R"(FILE is replaced only once the copy is complete.

Examples:
  membroker buffer get index copy.bin
  membroker buffer get index - --owner ann | sha256sum)";

inline constexpr const char* kBufferList = R"(Examples:
  membroker buffer list
  membroker buffer list --json | jq '.buffers[] | {name, size_bytes, pids: [.users[].pid]}')";

inline constexpr const char* kBufferRemove =
    R"(The name is free at once. Those who have the buffer open keep it, and its memory goes
with the last of them.

Examples:
  membroker buffer rm index)";

inline constexpr const char* kEvents =
    R"(Each device has two rings of recent records: one of failures, and one of activity.
A record must pass every filter. Standard error counts those that were overwritten
before they could be read. With --follow, the daemon's shutdown ends the command with 4,
but with --file it carries on across a restart.

WHEN is how long ago (10m), a local time (14:30, "2026-03-01 14:30:05"), one with its zone
(2026-03-01T13:30:05Z), or seconds since the epoch (@1772371805).

Examples:
  membroker events
  membroker events --ring activity --follow
  membroker events --device 1 --since 120 --json
  membroker events --domain vision --after 10m
  membroker events --trace memory.json
  membroker events --sequence 7
  membroker events --file /run/membroker/failures-0.ring)";

inline constexpr const char* kWhy =
    R"(It names the limit, who holds the memory, what could not be spilled, and what to do.
It works after the processes involved have exited. If WHO does not wait now, it shows the
longest waits since the latest refusal, with their causes, and then that refusal. Only an
operator sees other users' waits and refusals.

Examples:
  membroker why
  membroker why 41327
  membroker why train
  membroker why vision/train)";

inline constexpr const char* kEvict =
    R"(Sends SIGTERM, then SIGKILL after 5 s, and returns once the processes have died.
Only operators may do this, and `events --ring activity` shows who did.

Examples:
  membroker evict 41327
  membroker evict train
  membroker evict vision/train)";

inline constexpr const char* kSuspend =
    R"(Returns once all that can move is on the host, and prints what stayed. The program goes
on until its next GPU call, which waits for `resume`. The pid of `membroker run` stands for its
job. Users may suspend their own jobs, and operators any.

It exits 1 if a process is still busy after 20 s, does not answer, or finds no room on
the host. The job then goes on, and restores what had moved. Ctrl-C has the same effect.

Examples:
  membroker suspend 41327
  membroker suspend train)";

inline constexpr const char* kResume =
    R"(Each process brings its memory back at its next GPU call, as soon as there is room.

Examples:
  membroker resume 41327
  membroker resume train)";

inline constexpr const char* kReplay =
    R"(Prints how much memory a heap needs for the trace, how fast it allocates, and how often
it calls the daemon. The trace has the columns op,id,bytes,stream, or is a log of RMM's
logging adaptor. With the Python package, it may be the file of
torch.cuda.memory._dump_snapshot.

One thread makes all calls in the file's order, on up to 1,024 streams, and writes no
memory. Each repeat ends by freeing what is still live. A bad trace exits 2 and a refusal
3, and both name the line.

The fields of --json are allocations and streams (in the trace), repeats, peak_live_bytes
(the most that the trace has allocated at once), peak_held_bytes (the most that was
charged), and the last repeat's rpcs and ns_per_pair (its time for each allocation).

Examples:
  membroker replay trace.csv --repeat 6
  membroker replay snapshot.pickle
  membroker replay rmm_log.csv --domain etl --json)";

inline constexpr const char* kDoctor =
    R"(Checks the socket, permissions, versions, namespaces, the driver and NVML, and then
allocates, writes and frees 2 MiB on each device, which takes a CUDA context there. On a
node with Slurm it checks the shards too. Run it as the program's user, and in its
container.

It exits 0 unless a check fails. The first failure decides: 4 for no daemon, 3 for a
refusal, and 1 for anything else.

Examples:
  membroker doctor
  membroker doctor --domain serving --device 1)";

inline constexpr const char* kDemo =
    R"(Two CUDA programs that do not fit together both finish. Then it shows a cap, a failure
callback and the record of refusals. It leaves any running daemon alone.

The two programs fill the first visible GPU for some seconds. They are left out if there
is no GPU, if it cannot spill, or if other programs hold more than 2 GiB on it.

Examples:
  membroker demo)";

}  // namespace mb::cli::help
