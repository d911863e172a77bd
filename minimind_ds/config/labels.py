"""When two labels are the same one."""


def folded_label(label: str) -> str:
    """Returns what billing, Billing and BILLING share. Single letters and mixed case, as in mW, stay as they are."""
    label = label.strip()
    is_plain = len(label) > 1 and label in (label.upper(), label.capitalize(), label.title())
    return label.lower() if is_plain else label
