"""As much of the AMQP 1.0 type system as the broker needs.

A value that the broker only passes on stays as it came: `split` cuts without decoding.
"""

import struct

NULL = b"\x40"
_FIXED_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}
_SIGNED = {0x51, 0x54, 0x55, 0x61, 0x71, 0x81, 0x83}


def _packer(code, layout):
    packed = struct.Struct(f">B{layout}")
    return lambda number: packed.pack(code, number)


ubyte, ushort, uint = _packer(0x50, "B"), _packer(0x60, "H"), _packer(0x70, "I")
ulong, long, timestamp = _packer(0x80, "Q"), _packer(0x81, "q"), _packer(0x83, "q")


def boolean(value):
    return b"\x41" if value else b"\x42"


def binary(data, code=0xB0):
    return bytes([code]) + len(data).to_bytes(4) + data


def string(text):
    return binary(text.encode(), 0xB1)


def symbol(text):
    return binary(text.encode(), 0xB3)


def array(items):
    """Of values that all have the same wide type code."""
    return binary(len(items).to_bytes(4) + items[0][:1] + b"".join(i[1:] for i in items), 0xF0)


def mapping(pairs):
    items = [item for pair in pairs for item in pair]
    return binary(len(items).to_bytes(4) + b"".join(items), 0xD1)


def described(code, value):
    return bytes([0, 0x53, code]) + value


def record(code, length, fields):
    """A described list from {position: value}. The SDK needs every field, trailing nulls too."""
    body = b"".join(fields.get(position, NULL) for position in range(length))
    return described(code, binary(length.to_bytes(4) + body, 0xD0))


def end_of(data, start=0):
    """Where the value at `start` ends."""
    code = data[start]
    if code == 0:
        return end_of(data, end_of(data, start + 1))
    if code >> 4 in _FIXED_WIDTHS:
        return start + 1 + _FIXED_WIDTHS[code >> 4]
    body = start + 1 + _size_width(code)
    return body + int.from_bytes(data[start + 1 : body])


def split(data):
    values, start = [], 0
    while start < len(data):
        end = end_of(data, start)
        values.append(data[start:end])
        start = end
    return values


def undescribe(value):
    middle = end_of(value, 1)
    return scalar(value[1:middle]), value[middle:]


def items(value):
    """The members of a list or a map, still encoded."""
    return [] if value[0] < 0xC0 else split(value[1 + 2 * _size_width(value[0]) :])


def fields(value):
    """The members of a list, with nulls for those that the sender left off."""
    return items(value) + [NULL] * 14


def entries(value):
    """A map, with its keys decoded."""
    members = items(value)
    return dict(zip(map(scalar, members[::2]), members[1::2], strict=True))


def scalar(value):
    code = value[0]
    if code < 0x50:
        return {0x40: None, 0x41: True, 0x42: False}.get(code, 0)
    if code < 0xA0:
        return int.from_bytes(value[1:], signed=code in _SIGNED)
    content = value[1 + _size_width(code) :]
    return content.decode() if code & 0x0F else content


def _size_width(code):
    return 4 if code & 0x10 else 1
