from html.parser import HTMLParser

from bayesnas.runs.folder import RunFolder
from bayesnas.runs.monitor import Monitor
from bayesnas.runs.report import render_report
from bayesnas.runs.settings import Command
from bayesnas.runs.summary import Summary


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_a_searchs_report_is_one_file_with_every_picture(searched):
    page = Page((searched / "report.html").read_bytes())
    pictures = {
        attributes["alt"]: attributes["src"] for tag, attributes in page.tags if tag == "img"
    }
    assert set(pictures) == {"cell", "training", "accuracy against size", "variances over time"}
    assert all(source.startswith("data:image/png;base64,iVBOR") for source in pictures.values())
    assert not {"script", "link"} & {tag for tag, _ in page.tags}


def test_names_stay_text(tmp_path):
    name = r'<script>"$\x$" & é</script>'
    folder = RunFolder("compress", Command(out=str(tmp_path), data_root=name))
    with folder.claimed():
        monitor = Monitor(folder)
        with monitor.watching():
            monitor.scalars(1, {f"variance/{name}": 0.5})
        page = Page(render_report(folder, Summary({name: name}, name, {name: [[name], [name]]})))
    assert "script" not in {tag for tag, _ in page.tags}
    assert page.text.count(name) == 6
