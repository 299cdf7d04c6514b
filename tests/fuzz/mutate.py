"""Damage to bytes, to JSON values and to sequences."""

import copy
import json

ODD = [
    *(None, True, False, 0, 1, -1, 2, 2**31, 2**63, 10**30, 10**400, 0.5, -1e308, 1e308),
    *("", " ", "0", "{}", "[]", "{", "null", "\x00", "\ud83c", "\udf89", "é" * 300, "error"),
    *([], {}, [None], [[]], [{}], [""], {"": None}, {"\ud83c": 1}, {"type": []}),
]
MARKS = [
    *(b"\n", b"\r", b"\n\n", b"data: ", b"event: error\n", b"[DONE]", b"\xef\xbb\xbf", b"\xff"),
    *(b"\x00", b'"', b"\\", b"\\ud83c", b"{", b"}", b"```\n", b"NaN", b"1e999", b"9" * 5000),
    *(b"[" * 300, b"[" * 5000, b"\xed\xa0\xbc"),
]


def scramble(random, data):
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(data))
        end = start + random.choice([0, 0, 1, 4, 40, len(data)])
        new = random.choice([b"", random.randbytes(1), data[start:end] * 2, *MARKS])
        data = data[:start] + new + data[end:]
    return data


def places(value):
    """Each container in a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def reshape(random, value, donor=None):
    """JSON for `value` with a part or two dropped, made odd, or taken from `donor`."""
    box = [json.loads(json.dumps(value))]
    spare = list(places([value if donor is None else donor]))
    for _ in range(random.randint(1, 2)):
        nest, key = random.choice(list(places(box)))
        # A part of the same type gets past validation, to the logic behind it.
        parts = [*ODD, *(other[name] for other, name in spare)]
        alike = [part for part in parts if type(part) is type(nest[key])]
        move = random.random()
        if move < 0.15 and nest is not box:
            del nest[key]
        elif move < 0.3 and isinstance(nest[key], dict):
            other, name = random.choice(spare)
            nest[key][str(name)] = copy.deepcopy(other[name])
        elif move < 0.33:
            nest[key] = "<deep>"
        else:
            nest[key] = copy.deepcopy(random.choice(alike if alike and move < 0.75 else ODD))
    depth = random.choice([190, 210, 490, random.randint(900, 1000), 3000])
    return json.dumps(box[0]).replace('"<deep>"', "[" * depth + "]" * depth).encode()


def shuffle(random, items, donor):
    """`items`, with one dropped, repeated, moved or brought in from `donor`."""
    items = list(items)
    taken = items.pop(random.randrange(len(items))) if items else random.choice(donor)
    for item in random.choice([[], [taken], [taken, taken], [taken, random.choice(donor)]]):
        items.insert(random.randint(0, len(items)), item)
    return items


def split(random, data):
    cuts = sorted(random.randint(0, len(data)) for _ in range(random.choice([0, 1, 5, 40])))
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    return [piece for piece in pieces if piece]
