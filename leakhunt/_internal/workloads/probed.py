"""What a scenario and a command share: a tree that leakhunt starts, with the probe in it."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from ..allocators.catalogue import Allocator
from ..launch.signals import Interruption
from ..launch.tree import Tree
from ..model.launch import Launch, Mode
from ..model.names import printable
from ..model.recording import CodePlaces, Recording, Run, Work
from ..options.soak import SharedOptions
from ..paths import PACKAGE
from ..privacy.stored import Privacy, stored_settings
from ..session.bench import Limits
from ..session.crashes import SignalExplainer
from ..session.limits import MemoryGuard, find_room_bytes
from ..session.lost_blocks import seem_lost
from ..session.process import Member
from ..session.registry import ProcessRegistry, Questioner
from ..session.tree_memory import TreeMemory
from ..session.trigger_search import Subject, TriggerSearch, default_budget_seconds
from ..sources.cgroup import memory_limit_bytes
from ..store.folder import SavePace
from ..verdict.assembly import assemble


class ProbedWorkload:
    def __init__(
        self, options: SharedOptions, allocator: Allocator, privacy: Privacy, mode: Mode
    ) -> None:
        privacy.notice_variables(allocator.environment)
        self.launch = Launch(allocator=printable(allocator.name), pid=0, mode=mode)
        self.pace = SavePace()
        self._shared_options = options
        self._allocator = allocator
        self._privacy = privacy
        self._explainer = SignalExplainer()
        self._limit_bytes = options.memory_limit_bytes or memory_limit_bytes()
        self._questioner = Questioner(self._room_bytes, self._is_hurried)
        self._guard: MemoryGuard | None = None
        self._trigger_search = TriggerSearch()

    def _open_tree(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> Tree:
        self._interruption, is_isolated = interruption, self.launch.mode == "scenario"
        tree = Tree(self._allocator, self._shared_options.environment, is_isolated)
        self._tree = cleanup.enter_context(tree)
        tree.set_policy(
            has_watcher=1, forces_collections=1, follows_children=1, ends_with_supervisor=1
        )
        return tree

    def _facts(self) -> Recording:
        """Return what is known of every process of the tree."""
        allocator, options = self._allocator, self._shared_options
        return Recording(
            allocator=allocator.name,
            pid=self._tree.pid,
            mode=self.launch.mode,
            allocator_preload=allocator.preload,
            allocator_package=allocator.debian_package,
            allocator_settings=stored_settings(
                self._tree.environment, allocator.variable_prefixes, options.keeps_private
            ),
            keeps_private=options.keeps_private,
            warmup_iterations=options.warmup_iterations,
            memory_limit=self._limit_bytes,
            code=CodePlaces(foreign_folders=[printable(f"{PACKAGE}/")]),
        )

    def _follow(self, cleanup: contextlib.ExitStack, facts: Recording, is_guarded: bool) -> None:
        """Begin to follow the tree, which has just been started."""
        tree, launch = self._tree, self.launch
        launch.pid = tree.pid
        self._registry = ProcessRegistry(tree, launch, self._allocator, facts, self._questioner)
        self._memory = TreeMemory(launch, tree.folder)
        if is_guarded:
            guard = MemoryGuard(self._shared_options.memory_limit_bytes, self._measure, self._kill)
            self._guard = cleanup.enter_context(guard)

    def _measure(self, with_files: bool, limit_bytes: float) -> int:
        return self._memory.measure(with_files, limit_bytes)

    def _kill(self) -> None:
        self._memory.kill_largest()

    def _room_bytes(self, pid: int) -> int:
        return find_room_bytes(pid, self._limit_bytes, lambda files: self._measure(files, 0))

    def _is_hurried(self) -> bool:
        """Tell whether there has been a second Ctrl-C."""
        return self._interruption.count > 1

    def _members(self) -> list[Member]:
        return self._registry.members

    def seem_lost(self, pid: int, sites: list[int]) -> bool:
        return any(
            it.process.pid == pid and seem_lost(it.recorder, sites) for it in self._members()
        )

    def _may_find_triggers(self, save: Callable[[], Run], concurrency: int) -> bool:
        is_on = self._shared_options.trigger_search_seconds != 0
        return is_on and self._trigger_search.choose_leaks(assemble(save()), concurrency)

    def _find_triggers(self, subject: Subject) -> None:
        given_seconds = self._shared_options.trigger_search_seconds
        limits = Limits(
            given_seconds or default_budget_seconds(self.launch.seconds),
            lambda: self._room_bytes(self._tree.pid),
            lambda: bool(self._interruption.count),
        )
        self._registry.release()
        try:
            self._trigger_search.run(subject, limits)
        except Exception as error:  # the verdict stands without it, and must not be lost
            self._trigger_search.give_up(f"raised {type(error).__name__}")
        finally:
            subject.sender.end_trials()

    def _stored(self, recordings: list[Recording], work: Work | None) -> list[Recording]:
        marked = map(self._trigger_search.mark, recordings)
        return self._privacy.recordings([replace(each, work=work) for each in marked])

    def _read_pss(self) -> dict[int, int]:
        pids = [each.pid for each in self._registry.established]
        return self._memory.read(pids, self._tree.zombie_count)

    def _read_tree(self, members: list[Member], reads_pss: bool = True) -> None:
        registry = self._registry
        self._memory.processes = registry.running
        is_due = reads_pss and self._memory.pace.is_due
        pss_of = self._read_pss() if is_due else {}
        for member in members:
            self._privacy.notice_command(member.recording.command, member.process.pid)
            member.recording.pss = pss_of.get(member.process.pid, member.recording.pss)
        if gpu_bytes := sum(member.recorder.trails["gpu"].amount or 0 for member in members):
            self.launch.peak_gpu = max(self.launch.peak_gpu or 0, gpu_bytes)

    def _resume_tree(self, root: Member | None = None) -> bool:
        if not self._registry.resume(root):
            return False
        self.launch.status, self.launch.stop_reason = None, ""
        if self._guard:
            self._guard.guard_workload_again()
        return True

    def _measure_tree(self, reads_pss: bool = True) -> None:
        """Take the last checkpoints, and a last reading of PSS, since a leak peaks at the end."""
        self._registry.measure(is_stalled=self.launch.status == "stalled")
        if reads_pss:
            self._read_pss()
