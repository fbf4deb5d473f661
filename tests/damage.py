"""Seeded damage to values and to bytes."""

NUMBERS = [0, 1, 2, 3, 8, 16, 33, 255, 256, 1025, 2**16, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**64 - 1, -1, -(2**63)]
STRANGERS = [0.5, 1e-320, 1e308, float("inf"), float("nan"), True, "", "7", "a\nb\x1b[2J", "é" * 5000, [], [0], ["a"]]


def spoiled(value, random):
    """Usually near the value, with one part of it changed; sometimes anything at all."""
    if random.random() < 0.1 or value in (None, [], {}):
        return random.choice(NUMBERS + STRANGERS)
    if isinstance(value, dict):
        key = random.choice(list(value))
        rest = {each: value[each] for each in value if each != key}
        return rest if random.random() < 0.1 else value | {key: spoiled(value[key], random)}
    if isinstance(value, list):
        at = random.randrange(len(value))
        items = random.choice([[], [value[at]] * 2, *[[spoiled(value[at], random)]] * 3])
        return random.choice([value[:at], *[value[:at] + items + value[at + 1 :]] * 5])
    if isinstance(value, str):
        return scrambled(value.encode(), random).decode(errors="replace")
    if isinstance(value, float):
        return random.choice([-value, *STRANGERS[:5]])
    return random.choice([random.choice(NUMBERS), value // 2, min(2 * value, 2**63), abs(value - 1)])


def scrambled(data, random, within=None):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 6])):
        at = random.randrange(min(within or len(data), len(data)) + 1)
        number = (random.choice(NUMBERS) % 2**64).to_bytes(8, "little")
        new = random.choice([random.randbytes(1), number[:4], number, bytes([random.choice(b'09-. ,"{[')])])
        data[at : at + random.choice([len(new)] * 8 + [0, len(data)])] = new
    return bytes(data)
