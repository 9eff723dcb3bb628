from contextlib import closing

from edge_rag import Library
from edge_rag.serving.tables import Tables


def test_a_row_that_is_longer_than_the_header_gets_a_column(tmp_path):
    (tmp_path / "costs.csv").write_text("Item,Cost\npen,1\nink,2,urgent\nmap,4\n")
    with Library(tmp_path / "library.db") as library:
        library.ingest(tmp_path / "costs.csv")
        with closing(Tables(library.rows(library.files()[0]))) as tables:
            assert tables.query('SELECT SUM(Cost), MAX("column 3") FROM t1').rows == [[7, "urgent"]]
