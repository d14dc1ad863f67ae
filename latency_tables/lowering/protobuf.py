"""Protobuf's wire format, for the two jobs where its library would copy every weight."""

_LARGE_BYTES = 2**16
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def field_header(field: int, size: int) -> bytes:
    """The bytes that open a length-delimited field, whose number is under 16."""
    header = bytearray([field << 3 | _DELIMITED])
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size])


def without_large(message: memoryview, path: tuple[int, ...]) -> bytes:
    """Leaves out the large values of the field at `path`. IndexError means that it is damaged."""
    kept, start, at = [], 0, 0
    while at < len(message):
        began, (key, at) = at, _varint(message, at)
        if key & 7 not in (_VARINT, _DELIMITED):
            at += _FIXED_BYTES.get(key & 7, len(message))
            continue
        size, at = _varint(message, at)
        if key & 7 == _VARINT:
            continue
        at += size
        if key >> 3 == path[0] and size > _LARGE_BYTES and at <= len(message):
            kept.append(bytes(message[start:began]))
            start = at
            if path[1:]:
                inner = without_large(message[at - size : at], path[1:])
                kept += [field_header(path[0], len(inner)), inner]
    return b"".join([*kept, message[start:]])


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (message[at + place] & 127) << 7 * place
        if message[at + place] < 128:
            return value, at + place + 1
    raise IndexError
