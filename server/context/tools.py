"""Which of its own tools the server offers in a request, and what a call to one gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from warmline.server.changes import Change, ChangeKind
from warmline.server.config import describe
from warmline.server.context import definitions as defined
from warmline.server.context.sizes import CHARACTERS_A_TOKEN, Sizes
from warmline.server.context.store import REFERENCE, Listed, Store
from warmline.server.context.stored_texts import StoredTextReader
from warmline.server.context.workspace.meanings import MEMORY
from warmline.server.context.workspace.visible import VisibleFiles
from warmline.server.database import StoreError
from warmline.server.names import key_of
from warmline.server.turn import Call, Message, RequestError, Tool

_FILE = "workspace:"  # begins a file's reference, which tells it from an offloaded text of the same path


@dataclass(frozen=True)
class ServerTools:
    """The server's own tools, as one request may use them."""

    store: Store
    tenant: str
    sizes: Sizes
    limit: int  # tokens in a result
    max_steps: int
    workspace: VisibleFiles | None = None
    forks: bool = False
    can_call: bool = True  # else the model has no way to call a tool
    written: list[Change] = field(default_factory=list, compare=False)  # the files that calls have changed

    def reading(self, stored: bool) -> tuple[Tool, ...]:
        """Those that change nothing. `stored` says that there may be offloaded texts to read."""
        tools = defined.FOR_WORKSPACE if self.workspace else defined.FOR_STORE if stored else ()
        return tools if self.can_call and self.max_steps else ()

    def offered(self, stored: bool) -> tuple[Tool, ...]:
        writing = defined.FOR_WRITING if self.workspace and self.workspace.settings.writable else ()
        tools = (*self.reading(stored), *writing, *([defined.FORK] if self.forks else []))
        return tools if self.can_call and self.max_steps else ()

    def run(self, call: Call, window: Sequence[Message]) -> Message:
        """Any call but a fork. It blocks, and is for the store's thread."""
        try:
            if call.name == defined.READ.name and references(window):
                name = defined.Read.model_validate(call.arguments).name
                if image := self._reader(window).image(name):
                    parts = (
                        {"type": "text", "text": image[0]},
                        {"type": "image_url", "image_url": {"url": image[1]}},
                    )
                    return replace(result(call, image[0]), media=parts)
            return result(call, self._answer(call, window))
        except ValidationError as error:
            return result(call, f"Error: {describe(error)}")
        except (RequestError, StoreError) as error:
            return result(call, f"Error: {error}")

    def _answer(self, call: Call, window: Sequence[Message]) -> str:
        match call.name, self.workspace:
            case defined.READ.name, _:
                read = defined.Read.model_validate(call.arguments)
                line, column = max(read.line, 1), max(read.column, 1)
                return self._reader(window).read(read.name, line, read.lines, column)
            case defined.GREP.name, _:
                grep = defined.Match.model_validate(call.arguments)
                return self._listing(self._reader(window).grep(grep.pattern, grep.name))
            case defined.GLOB.name, _:
                glob = defined.Match.model_validate(call.arguments)
                return self._listing(self._reader(window).glob(glob.pattern))
            case defined.SEARCH.name, VisibleFiles() as workspace:
                search = defined.Search.model_validate(call.arguments)
                hits = workspace.search(search.query, search.hits)
                return self._listing(f"[{hit.path}, line {hit.line}]\n{hit.text}\n" for hit in hits)
            case defined.WRITE.name, VisibleFiles() as workspace if workspace.settings.writable:
                return self._write(workspace, defined.Write.model_validate(call.arguments))
            case defined.REMEMBER.name, VisibleFiles() as workspace if workspace.settings.writable:
                return self._remember(workspace, defined.Remember.model_validate(call.arguments).fact)
        raise RequestError(f"{call.name} can't be called here.")

    def _write(self, workspace: VisibleFiles, asked: defined.Write) -> str:
        path = asked.path.removeprefix(_FILE).removeprefix("./")
        if key_of(path) == key_of(MEMORY) and not asked.append:
            raise RequestError(f"{MEMORY} can only be added to. Call store_remember.")
        file, replaced = workspace.write(path, asked.text, asked.append)
        self.written.append(
            Change(ChangeKind.FILE_REPLACED if replaced else ChangeKind.FILE_WRITTEN, file.path)
        )
        return f"Saved {file.path} ({file.size} bytes)."

    def _remember(self, workspace: VisibleFiles, fact: str) -> str:
        """A retried request adds nothing twice."""
        line = f"- {' '.join(fact.split())}"
        if line not in workspace.text(MEMORY).split("\n"):
            self._write(workspace, defined.Write(path=MEMORY, text=f"{line}\n", append=True))
        return f"Saved in {MEMORY}."

    def _reader(self, window: Sequence[Message]) -> StoredTextReader:
        """The texts that the window leads to, and then the workspace's files."""
        workspace, roots = self.workspace, references(window)
        listed = self.store.reached(self.tenant, roots) if roots else []
        files = workspace.files() if workspace else []
        listed += [Listed(_FILE + file.path, file.path, file.size) for file in files]

        def body(one: Listed) -> str:
            if workspace and one.reference.startswith(_FILE):
                return workspace.text(one.source)
            return self.store.get(self.tenant, one.reference) or ""

        return StoredTextReader(listed, body, self.sizes, self.limit)

    def _listing(self, lines: Iterable[str]) -> str:
        text = ""
        for line in lines:
            text += f"{line}\n"
            if len(text) > CHARACTERS_A_TOKEN * self.limit:
                break
        shown = self.sizes.within(text, self.limit)
        if shown != text:
            return f"{shown}\n[There is more. Narrow the pattern.]"
        return text or "Nothing matches."


def result(call: Call, text: str) -> Message:
    return Message("tool", (text,), call_id=call.id, where="reply", change=ChangeKind.SERVER_STEP)


def references(messages: Sequence[Message]) -> list[str]:
    """Only in text that we wrote."""
    kinds = ChangeKind.RESULT_OFFLOADED, ChangeKind.HISTORY_SUMMARISED
    own = (message for message in messages if message.change in kinds)
    return [reference for message in own for reference in REFERENCE.findall(message.text)]
