"""Keeps CUDA_VISIBLE_DEVICES on the job's own GPUs."""

import os

_renumbering_checked = False


def check() -> None:
    # Not cached: `gpuq.reserve` can change it, and os.environ.clear() would never end if variables kept coming back.
    given = os.environ.get("GPUQ_JOB_GPUS")
    if given is None:
        return
    asked = os.environ.get("CUDA_VISIBLE_DEVICES")
    if asked is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = given
    else:
        own, wanted = _own_cards(), _named_cards(asked)
        if any(card not in own for card in wanted):
            corrected = ",".join(_move_onto(own, wanted))
            os.environ["CUDA_VISIBLE_DEVICES"] = corrected
            _tell(asked, corrected, given)
    # In any other order, the same numbers can mean other cards.
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"


def follow_renumbering() -> None:
    """Switches to UUIDs if a GPU has vanished since the job started, as its numbers may then mean other cards."""
    global _renumbering_checked
    own, uuids = _own_cards(), _own_uuids()
    if _renumbering_checked or not uuids or not all(card.isdigit() for card in own):
        return
    _renumbering_checked = True
    from .nvml import Nvml

    nvml = Nvml()
    try:
        now = nvml.uuids(max(map(int, own)) + 1)
    finally:
        nvml.close()
    # CUDA does not count a lost GPU that NVML still lists.
    if None in now or [now[int(card)] for card in own] != uuids:
        visible = visible_uuids()
        os.environ["GPUQ_JOB_GPUS"] = ",".join(uuids)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)


def visible_uuids() -> "list[str]":
    """The UUID of each GPU that this process sees, in CUDA's order, or its number if the UUID is not known."""
    uuids = dict(zip(_own_cards(), _own_uuids()))
    return [uuids.get(card, card) for card in _named_cards(os.environ.get("CUDA_VISIBLE_DEVICES", ""))]


def own_cards_for(text: str) -> "list[str]":
    """The job's GPUs that stand in for those which a list of numbers or UUIDs names."""
    return _move_onto(_own_cards(), _named_cards(text))


def _own_uuids() -> "list[str]":
    return [uuid for uuid in os.environ.get("GPUQ_JOB_UUIDS", "").split(",") if uuid]


def _own_cards() -> "list[str]":
    return [card for card in os.environ["GPUQ_JOB_GPUS"].split(",") if card]


def _named_cards(text: str) -> "list[str]":
    """As CUDA reads it: an entry that is neither a number nor a UUID, such as -1, ends the list."""
    cards = []
    for word in text.split(","):
        entry = word.strip().lstrip("+")
        digits = entry[: len(entry) - len(entry.lstrip("0123456789"))]
        if digits:
            cards.append(str(int(digits)))
        elif entry.startswith(("GPU-", "MIG-")):
            cards.append(_card_with_uuid(entry))
        else:
            break
    return cards


def _card_with_uuid(prefix: str) -> str:
    for position, uuid in enumerate(_own_uuids()):
        if uuid.startswith(prefix):
            return _own_cards()[position]
    return prefix


def _move_onto(own: "list[str]", wanted: "list[str]") -> "list[str]":
    free = [card for card in own if card not in wanted]
    moved = []
    for card in wanted:
        if card in own:
            moved.append(card)
        elif free:
            meant = _meant_by(card, own)
            moved.append(free.pop(free.index(meant) if meant in free else 0))
    return moved


def _meant_by(card: str, own: "list[str]") -> str:
    """Scripts count their GPUs from 0. Different numbers below len(own) must give different cards."""
    numbers = [str(number) for number in range(len(own))]
    number = numbers[int(card) % len(own) if card.isdigit() else 0]
    if number in own:
        return number
    unmatched_numbers = [other for other in numbers if other not in own]
    unmatched_cards = [other for other in own if other not in numbers]
    return unmatched_cards[unmatched_numbers.index(number)]


def _tell(asked: str, corrected: str, given: str) -> None:
    """Logs the change once for each value in the whole job, since every rank and data worker repeats it."""
    marker = os.path.join(os.environ["GPUQ_JOB_PEAKS"], "told-" + os.fsencode(asked).hex()[:200])
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        return
    except OSError:
        pass  # a repeated line is better than none
    cards = f"GPUs {given}" if "," in given else f"GPU {given}" if given else "no GPU"
    line = f"gpuq: this job was given {cards}, so CUDA_VISIBLE_DEVICES={asked!r} was changed to {corrected!r}.\n"
    os.write(2, os.fsencode(line))
