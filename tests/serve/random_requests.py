"""Sends the same seeded random requests to the bare engine and through `serve`, and compares what comes back.

It compares statuses, logprobs, and the tokens that each engine really read while a request waited. Those are taken from
the engine's own metrics, because a reply counts as reused what `serve` has had it read ahead.

    python -m tests.serve.random_requests [--requests 3000] [--seed 0]
"""

import argparse
import http.client
import json
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..support import servers
from ..support.servers import IK_SERVER, TOP_LOGPROBS, likeliest_tokens, logprob_gap
from ..support.waiting import eventually
from .chats import ROUNDING
from .random_chats import Call, Chat, RandomChats
from .random_scenarios import IK_SCENARIOS, SCENARIOS, started

MOST_READ_RATIO = 1.05
_FAULT_IN_LOG = re.compile(r"the cache failed|cannot |did not reuse|did not take ours|we made|whole files|Traceback")


@dataclass(frozen=True)
class Result:
    status: int
    text: str = ""
    logprobs: list = field(default_factory=list)


@dataclass
class Totals:
    requests: int = 0
    read: int = 0
    read_by_bare: int = 0
    more_read_at_once: int = 0  # Than by the bare engine, for requests that were sent together.
    largest_gap: float = 0.0
    events: Counter = field(default_factory=Counter)

    @property
    def read_ratio(self):
        return self.read / self.read_by_bare


class Mismatch(AssertionError):
    pass


def _logprobs_of_iks(likeliest):
    """Its /completion gives texts and probabilities, and 0 for a token that its samplers have cut off."""
    return {each["tok_str"]: math.log(each["prob"]) for each in likeliest if each["prob"]}


def _result(path, status, content):
    if status != 200:
        return Result(status)
    body = json.loads(content)
    if path == "/v1/messages":
        return Result(status, "".join(block.get("text", "") for block in body["content"]))
    if path == "/v1/responses":
        return Result(status, "".join(part["text"] for item in body["output"] for part in item["content"]))
    if path == "/v1/chat/completions":
        choice = body["choices"][0]
        return Result(status, choice["message"]["content"], likeliest_tokens(choice["logprobs"]["content"]))
    positions = body["completion_probabilities"]
    if positions and "probs" in positions[0]:
        return Result(status, body["content"], [_logprobs_of_iks(position["probs"]) for position in positions])
    return Result(status, body["content"], likeliest_tokens(positions))


def _is_busy(slot):
    return slot["is_processing"] if "is_processing" in slot else slot["state"] != 0


def _headers(key, chat):
    session = {"x-opencode-session-id": chat.session} if chat and chat.session else {}
    return {"Authorization": f"Bearer {key}"} | session


def _ask(server, call):
    response = server.request(call.path, call.body, _headers(call.key, call.chat))
    return _result(call.path, response.status, response.read())


class Run:
    def __init__(self, scenario, seed, bare, proxy):
        self.scenario, self.rng, self.bare, self.proxy = scenario, random.Random(seed), bare, proxy
        self.is_ik = bare.command[0] == IK_SERVER
        self.seen_systems = set()  # With the key that has sent each.
        self.totals, self.engine_kills = Totals(), 0
        self.chats = RandomChats(scenario, self.rng, self.totals.events, self.is_ik)

    # Comparing.

    def ask_bare(self, call):
        """Version 2 aborts on some prompts that a hybrid's slot already holds. A cold read is then the oracle."""
        if self.is_ik:
            return self.cold_read(call)
        with suppress(OSError, http.client.HTTPException):
            return _ask(self.bare, call)
        return None

    def revive_bare(self):
        self.bare.kill()
        self.bare.start()
        self.totals.events["abort of the bare engine"] += 1

    def cold_read(self, call):
        path = "/v1/chat/completions" if call.with_logprobs else call.path
        return _ask(
            self.bare, replace(call, path=path, body=(call.with_logprobs or call.body) | {"cache_prompt": False})
        )

    def compare(self, call, ours, theirs):
        self.totals.requests += 1
        # The engine fails to make several replies if their prompt has filled a shared window. Whether it has depends
        # on how much of it the engine had to read, so there too a cold read decides.
        if ours.status != theirs.status and call.body.get("n") and self.scenario.kind == "window":
            self.totals.events["second opinion"] += 1
            theirs = ours if 500 in (ours.status, theirs.status) and self.cold_read(call).status == 500 else theirs
        if ours.status != theirs.status:
            raise Mismatch(f"{call.path} got {ours.status}, and {theirs.status} from the bare engine")
        if (
            ours.status == 200
            and not self.agrees(ours, theirs, call)
            and not self.agrees(ours, self.cold_read(call), call)
        ):
            gap = logprob_gap(ours.logprobs, theirs.logprobs) if ours.logprobs else None
            raise Mismatch(
                f"{call.path} said {ours.text!r}, the bare engine {theirs.text!r}, and logprobs are off by {gap}"
            )
        if call.chat and theirs.status == 200:
            call.chat.reply = theirs.text

    def agrees(self, ours, theirs, call):
        if ours.logprobs:
            gap = logprob_gap(ours.logprobs, theirs.logprobs)
            self.totals.largest_gap = max(self.totals.largest_gap, gap if gap <= ROUNDING else 0)
            self.totals.events["second opinion"] += gap > ROUNDING
            return gap <= ROUNDING
        # Only the text is known. It may part from the bare engine's where two tokens were all but tied.
        prefill = call.chat.messages[-1]["content"] if call.chat.messages[-1]["role"] == "assistant" else ""
        said, expected = ours.text.removeprefix(prefill), theirs.text.removeprefix(prefill)
        for letter, expected_letter, likeliest in zip(said, expected, theirs.logprobs, strict=False):
            if letter != expected_letter:
                return max(likeliest.values()) - likeliest.get(ord(letter), -99) <= 2 * ROUNDING
        return said == expected

    def send(self, calls, *, counts=True):
        """All at once, to each server in turn."""
        with ThreadPoolExecutor(len(calls)) as pool:
            before = self.proxy.tokens_read()
            ours = list(pool.map(lambda call: _ask(self.proxy, call), calls))
            if any(result.status == 502 for result in ours):
                raise Mismatch("the engine aborted behind `serve`")
            read = self.proxy.tokens_read() - before
            before = self.bare.tokens_read()
            theirs = list(pool.map(self.ask_bare, calls))
        if None in theirs:
            self.revive_bare()
            theirs = [self.cold_read(call) for call in calls]
        elif counts:
            read_by_bare = self.bare.tokens_read() - before
            self.totals.read += read
            self.totals.read_by_bare += read_by_bare
            if len(calls) > 1:
                self.totals.more_read_at_once += read - read_by_bare
        self.check_privacy(calls, read)
        for call, one, other in zip(calls, ours, theirs, strict=True):
            self.compare(call, one, other)

    def check_privacy(self, calls, read):
        """A system prompt that is new to a key must be read, whichever other keys have sent it."""
        new = {(call.key, call.chat.messages[0]["content"]) for call in calls if call.chat}
        new = {pair for pair in new - self.seen_systems if pair[1] in self.chats.systems}
        self.seen_systems |= new
        if read < sum(len(system) - 10 for _, system in new):
            raise Mismatch("one key reused another's system prompt")

    # The steps of a run.

    def one_request(self):
        self.send([self.chats.call_for(self.chats.next_chat())])

    def several_at_once(self):
        self.send([self.chats.call_for(self.chats.next_chat()) for _ in range(self.rng.randint(2, 4))])

    def same_chat_under_two_keys(self):
        """The second may even ask for the first's slot."""
        self.chats.systems.append(secret := self.chats.text(300))
        slot = self.rng.choice([{}, {"id_slot": self.rng.randrange(self.scenario.slots)}])
        for key in self.rng.sample(self.chats.keys, 2):
            call = self.chats.call_for(
                Chat(key, [{"role": "system", "content": secret}, {"role": "user", "content": "why"}])
            )
            self.send([replace(call, body=call.body | slot)])
        self.chats.systems.pop()

    def invalid_request(self):
        chat = self.chats.next_chat()
        call = self.chats.call_for(chat)
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
        too_long = {"role": "user", "content": self.chats.text(11_000)}
        bodies = [{}, {"messages": 7}, {"messages": [*chat.messages, image]}, {"messages": [*chat.messages, too_long]}]
        if self.is_ik:
            bodies.pop()  # It would cut such a prompt to fit, and answer.
        self.send([Call("/v1/chat/completions", self.rng.choice(bodies), chat.key)])
        self.send([call])

    def uncached_request(self):
        """One that `serve` does not park. Most can be bound to a slot, but not one for several replies."""
        chat = self.chats.next_chat()
        call = self.chats.call_for(replace(chat, is_raw=True), 4)
        if self.scenario.hides_cache_reuse or self.is_ik or self.rng.random() < 0.4:
            self.send([replace(call, body=call.body | {"cache_prompt": False})])
        elif self.scenario.slots > 1 and self.rng.random() < 0.5:
            body = {"messages": chat.messages, "n": 2, "max_tokens": 2, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
            self.send([Call("/v1/chat/completions", body | {"temperature": 0}, chat.key, chat)])
        else:
            body = {"input_prefix": self.chats.text(100), "input_suffix": "", "n_predict": 2, "n_probs": TOP_LOGPROBS}
            self.send([Call("/infill", body | {"temperature": 0}, chat.key)])

    def cancel(self):
        """The client hangs up once the reply has begun."""
        chat = self.chats.next_chat()
        call = self.chats.call_for(replace(chat), 300)
        path = "/v1/chat/completions" if call.with_logprobs else call.path
        body = (call.with_logprobs or call.body) | {"stream": True}
        self.seen_systems.add((chat.key, chat.messages[0]["content"]))
        for server in (self.proxy, self.bare):
            try:
                with server.request(path, body, _headers(chat.key, chat)) as response:
                    response.readline()
                eventually(lambda server=server: not any(map(_is_busy, server.call("/slots"))))
            except (OSError, http.client.HTTPException):
                assert server is self.bare
                self.revive_bare()

    def hang_up_early(self):
        """The client does not wait for a word of the reply."""
        chat = self.chats.next_chat()
        call = self.chats.call_for(replace(chat), 2000)
        self.seen_systems.add((chat.key, chat.messages[0]["content"]))
        headers = {"Content-Type": "application/json"} | _headers(chat.key, chat)
        with closing(http.client.HTTPConnection("127.0.0.1", self.proxy.port)) as connection:
            connection.request("POST", call.path, json.dumps(call.body), headers)
            time.sleep(self.rng.choice([0.01, 0.05, 0.3]))
        self.send([self.chats.call_for(chat)], counts=False)

    def overflow(self):
        """A reply that fills the context, so that the engine shifts its rows. Then a prompt of what is left there."""
        key, head, line = self.rng.choice(self.chats.keys), self.chats.text(50), self.chats.text(40)
        body = {"temperature": 0, "n_probs": TOP_LOGPROBS, "n_keep": len(head), "n_discard": 400}
        prompt = head + line * ((self.context - len(head) - 4) // len(line))
        filling = Call("/completion", body | {"prompt": prompt, "n_predict": 60}, key)
        if self.is_ik:  # It shifts wrongly in a cold read, so there is nothing to compare this one with.
            assert _ask(self.proxy, filling).status == 200
        else:
            self.send([filling], counts=False)
        # The bare engine would reuse its shifted rows too, so this is compared with a cold read.
        call = Call("/completion", body | {"prompt": prompt[:1000], "n_predict": 4}, key)
        self.compare(call, _ask(self.proxy, call), self.cold_read(call))

    def pause(self):
        if self.scenario.idle_s is None:
            self.wait_for_reading_ahead()
        elif self.scenario.idle_s < 1:
            self.proxy.saved()
        else:
            time.sleep(0.02)

    def wait_for_reading_ahead(self):
        """To its end, or until about the time at which it begins."""
        if self.rng.random() < 0.5:
            time.sleep(self.rng.uniform(0.4, 0.7))
        else:
            self.proxy.prepared()

    def restart(self):
        self.check_log()
        self.count_reading_ahead()
        self.engine_kills = 0
        if self.rng.random() < 0.5:
            self.totals.events["kill of the proxy"] += 1
            self.proxy.restart()
        else:
            assert self.proxy.stop() == 0
            self.proxy.start()

    def kill_of_the_engine(self):
        self.check_log()
        (engine,) = self.proxy.children()
        engine.kill()
        self.engine_kills += 1
        eventually(lambda: self.proxy.output().count("starting it again") == self.engine_kills)
        eventually(lambda: self.proxy.request("/health").status == 200)
        self.one_request()

    def check_log(self):
        """After a kill of the engine, the saves that were under way do fail."""
        log = self.proxy.output()
        if log.count("starting it again") > self.engine_kills:
            raise Mismatch("the engine aborted behind `serve`")
        faults = [line for line in log.partition("the engine ended")[0].splitlines() if _FAULT_IN_LOG.search(line)]
        # A request that the engine refuses cannot be tokenized either.
        faults = [line for line in faults if not re.search(r"status [45]00", line)]
        # Version 2 may prefer a slot that has just finished the same chat to the one that it was steered to.
        races = [line for line in faults if re.match(r"\S+ messages, .*did not reuse", line)]
        if len(races) <= self.totals.events["several at once"] // 8 + 1:
            faults = [line for line in faults if line not in races]
        if faults and not self.engine_kills:
            raise Mismatch(f"`serve` reported a fault: {faults[0]}")

    @property
    def context(self):
        return self.bare.call("/props")["default_generation_settings"]["n_ctx"]

    def run(self, requests):
        steps = {self.one_request: 70, self.several_at_once: 5, self.pause: 10}
        steps |= {self.cancel: 3, self.invalid_request: 3, self.uncached_request: 3}
        if self.scenario.restarts:
            steps |= {self.restart: 1.5, self.kill_of_the_engine: 1}
        if self.scenario.keys > 1:
            steps[self.same_chat_under_two_keys] = 3
        if self.is_ik:
            steps[self.hang_up_early] = 2
        if self.scenario.shifts_context:
            steps[self.overflow] = 3
        while self.totals.requests < requests:
            step = self.rng.choices(list(steps), list(steps.values()))[0]
            self.totals.events[step.__name__.replace("_", " ")] += 1
            step()
            self.check_log()
        self.count_reading_ahead()
        return self.totals

    def count_reading_ahead(self):
        self.totals.events["read ahead"] += self.proxy.output().count(" tokens ahead")


def run(program, scenario, seed, requests, folder):
    with started(program, scenario, folder) as (bare, proxy):
        current = Run(scenario, seed, bare, proxy)
        try:
            return current.run(requests)
        except BaseException:
            print(f"{scenario}, seed {seed}, request {current.totals.requests}:\n{proxy.output()[-2500:]}")
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=3000, help="for each engine")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenario", type=int, action="append", help="only the one of this number")
    parser.add_argument("programs", nargs="*", help="by default the llama-server on PATH, and that of `make llama-4`")
    options = parser.parse_args()
    programs = options.programs or [each for each in (servers.LLAMA_SERVER, servers.LLAMA_SERVER_4) if each]
    if not programs:
        sys.exit("This needs llama-server on PATH.")
    has_missed = False
    for program in programs:
        print(program)
        scenarios = IK_SCENARIOS if program == IK_SERVER else SCENARIOS
        numbers, requests, events = options.scenario or range(len(scenarios)), 0, Counter()
        for number in numbers:
            scenario, share = scenarios[number], -(-options.requests // len(numbers))
            with tempfile.TemporaryDirectory() as folder:
                totals = run(program, scenario, options.seed + number, share, Path(folder))
            line = f"{number:3} {scenario}: {totals.requests} alike, within {totals.largest_gap:.4f}"
            if scenario.is_like_for_like and program != IK_SERVER:
                line += f"; read {totals.read:,} / {totals.read_by_bare:,} = {totals.read_ratio:.3f}"
                has_missed |= totals.read_ratio > MOST_READ_RATIO
            print(line, flush=True)
            requests, events = requests + totals.requests, events + totals.events
        print(f"{requests:,} answers, none different:", ", ".join(f"{name} {n}" for name, n in events.most_common()))
    if has_missed:
        sys.exit(f"`serve` read more than {MOST_READ_RATIO} times what the bare engine did.")


if __name__ == "__main__":
    main()
