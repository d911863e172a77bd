"""Tables as Excel and other programs save them."""

import datetime
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.cells import shown
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.errors import InputError

HEADER = ["question", "answer"]
MOMENT = datetime.datetime(2024, 3, 5, 14, 7, 9)


def rows_of(name, **options):
    return [
        [cell for column, cell in row.items() if column]
        for _, row in Corpus([str(name)], ReadSettings(**options)).raw_records()
    ]


def workbook(path, edit=lambda book: None, **sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(path)
    return path


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    change(parts)
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (13800138000, "General", "13800138000"),
        (1e-7, "General", "0.0000001"),
        (0.256, "0%", "26%"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (1234.5, "#,##0.00", "1,234.50"),
        (1.5, "0.0#", "1.5"),
        (501, "00000", "00501"),
        (5550142, "000\\-0000", "555-0142"),
        (-1234.5, '"¥"#,##0.00_);[Red]\\("¥"#,##0.00\\)', "(¥1,234.50)"),
        (-5, "[$€-407]0.00", "-€5.00"),
        (12, '0" kg"', "12 kg"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.75, "# ?/?", "0.75"),
        (0.312, ".000", ".312"),
        (12.34, ".00", "12.34"),
        (123456, '0\\.0,"万"', "123456"),
        (1500000, '#,##0.0,,"M"', "1500000"),
        (datetime.time(14, 5, 7, 123000), "hh:mm:ss.000", "14:05:07.123"),
        (True, "General", "TRUE"),
        (MOMENT, "mm-dd-yy", "2024-03-05"),
        (MOMENT, "yyyy/m/d h:mm:ss", "2024/3/5 14:07:09"),
        (MOMENT, 'yyyy"年"m"月"d"日";@', "2024年3月5日"),
        (MOMENT, "[$-409]d\\-mmm\\-yy", "5-Mar-24"),
        (MOMENT.time(), "h:mm AM/PM", "2:07 PM"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    ],
)
def test_cells_look_as_they_do_in_excel(value, number_format, text):
    assert shown(value, number_format) == text


@given(st.integers(-(10**15) + 1, 10**15 - 1))
def test_a_whole_number_keeps_its_digits(number):
    assert shown(float(number), "General") == shown(number, "#,##0").replace(",", "") == str(number)


def test_a_sheet_with_a_title_gaps_and_merged_cells(tmp_path):
    rows = [
        ["三月的问题"],
        [],
        [None, *HEADER],
        [None, "价格？", 0.25],
        [],
        [None, "a\r\nb", "多"],
        [None, "c"],
        [],
        [],
    ]

    def edit(book):
        book["data"]["C4"].number_format = "0%"
        for cells in ("C6:C7", "B4:B5", "C4:C5"):
            book["data"].merge_cells(cells)
        book["notes"].sheet_state = "hidden"

    path = workbook(tmp_path / "a.xlsx", edit, cover=[["Exported in March"]], data=rows, notes=[["x", "y"]])
    assert [[cell.replace("\r", "") for cell in row] for row in rows_of(path)] == [
        ["价格？", "25%"],
        ["a\nb", "多"],
        ["c", "多"],
    ]
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, "inner/a.xlsx")
    assert rows_of(tmp_path / "a.zip") == rows_of(tmp_path / "a.zip/inner/a.xlsx/data") == rows_of(path)


def test_what_excel_itself_writes(tmp_path):
    """It has a list of shared strings, numbered formats for Chinese dates, and perhaps a size that is wrong."""

    def as_excel(parts):
        sheet, constants = "xl/worksheets/sheet2.xml", openpyxl.xml.constants
        parts[sheet] = re.sub('<c r="A2".*?</c>', '<c r="A2" t="s"><v>1</v></c>', parts[sheet]).replace("A1:B2", "A1")
        runs = "<r><t>哪</t></r><r><t>天_x000A_？</t></r><rPh sb='0' eb='1'><t>na</t></rPh>"
        parts["xl/strings.xml"] = f'<sst xmlns="{constants.SHEET_MAIN_NS}"><si><t>unused</t></si><si>{runs}</si></sst>'
        listed = f'<Override PartName="/xl/strings.xml" ContentType="{constants.SHARED_STRINGS}"/><Override'
        parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("<Override", listed, 1)
        parts["xl/styles.xml"] = parts["xl/styles.xml"].replace('<xf numFmtId="164"', '<xf numFmtId="31"')

    path = rewritten(workbook(tmp_path / "a.xlsx", data=[HEADER, ["?", MOMENT]]), as_excel)
    assert rows_of(path) == [["哪天\n？", "2024年3月5日"]]


def test_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", 一月=[HEADER, ["a", 1]], 二月=[HEADER, ["b", 2]])
    with pytest.raises(InputError, match=r"several sheets with data: 一月, 二月.*a\.xlsx/一月"):
        rows_of(path)
    with pytest.raises(InputError, match="no sheet called 三月"):
        rows_of(path / "三月")
    assert rows_of(path / "二月") == [["b", "2"]]


def test_a_damaged_workbook(tmp_path):
    path = rewritten(workbook(tmp_path / "a.xlsx", data=[HEADER]), lambda parts: parts.pop("xl/workbook.xml"))
    with pytest.raises(InputError, match="is no whole workbook"):
        rows_of(path)


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ('"Chat" means?\tCat.\nb\tc', [['"Chat" means?', "Cat."], ["b", "c"]]),
        ('a\t"Dear all\nb\tIt is 12"\nc\td', [["a", '"Dear all'], ["b", 'It is 12"'], ["c", "d"]]),
        ('"Best\tx\n\n nice\ty\nend 5"\tz', [['"Best', "x"], [" nice", "y"], ['end 5"', "z"]]),
        ('a\t"never closed\nb\tc', [["a", '"never closed'], ["b", "c"]]),
        ('a\t"two\nlines, ""quoted"""\n"b\tb"\tc', [["a", 'two\nlines, "quoted"'], ["b\tb", "c"]]),
    ],
)
def test_quotes_among_tabs(tmp_path, body, rows):
    (tmp_path / "a.tsv").write_text(f"question\tanswer\n{body}\n")
    assert rows_of(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize(
    "body", ["Ring her,call\nWrite,email\nPing him,text\nRing,call", "Send mum a short note.,text\nRing,call"]
)
def test_a_row_is_not_taken_for_the_header(tmp_path, body):
    (tmp_path / "a.csv").write_text(body)
    with pytest.raises(InputError, match="found no header"):
        rows_of(tmp_path / "a.csv")


@pytest.mark.parametrize("top", ["Exported,2024-03-01\ntext,label", 'text,"Rate how happy you are."'])
def test_a_header_that_could_be_doubted(tmp_path, top):
    (tmp_path / "a.csv").write_text(f"{top}\na,b\n")
    assert rows_of(tmp_path / "a.csv") == [["a", "b"]]


def test_columns_of_one_name_are_both_kept(tmp_path):
    (tmp_path / "a.csv").write_text("text,note,Note\na,b,c\n")
    assert rows_of(tmp_path / "a.csv") == [["a", "b", "c"]]
