from ar_cli.output.tables import table


def test_columns_line_up_after_wide_and_combining_characters() -> None:
    rows = [("退款单", "a"), ("cafe\u0301", "b")]
    assert list(table(("NAME", "NOTE"), rows)) == ["NAME    NOTE", "退款单  a", "cafe\u0301    b"]
