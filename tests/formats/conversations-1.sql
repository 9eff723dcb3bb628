-- Conversations of version 1, as edge-rag 0.1.0 wrote it. Never change this file: a new version of the format gets another.
PRAGMA page_size = 4096;
PRAGMA journal_mode = delete;
PRAGMA application_id = 1699891043;
PRAGMA user_version = 1;
CREATE TABLE conversations (id TEXT PRIMARY KEY, library TEXT NOT NULL, updated REAL, data TEXT NOT NULL);
CREATE TABLE turns (id INTEGER PRIMARY KEY, conversation TEXT NOT NULL, data TEXT NOT NULL);
CREATE TABLE preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE INDEX turns_by_conversation ON turns (conversation);
INSERT INTO conversations VALUES ('00000000000000000000000000000000', '"/notes/library.db"', 1798227685.4028747, '{"title": "Notice", "pin": null, "filters": ["*.pdf"]}');
INSERT INTO conversations VALUES ('11111111111111111111111111111111', '"/notes/library.db"', 1798227685.443189, '{"title": "Garden", "pin": "/notes/garden.md", "filters": []}');
INSERT INTO turns VALUES (1, '00000000000000000000000000000000', '{"question": "How long is the notice?", "answer": "Three months. It is fixed.", "outcome": "answered", "sources": [{"path": "/notes/lease.pdf", "location": "page 1, Notice", "start": 0, "end": 44, "digest": "a61090dc4acf193e"}], "sentences": [{"start": 0, "end": 13, "source": 0, "source_start": 0, "source_end": 44}, {"start": 14, "end": 26, "source": null, "source_start": 0, "source_end": 0}], "trail": [{"query": "notice", "paths": ["/notes/lease.pdf"]}], "notices": ["A note."], "inherited": []}');
INSERT INTO turns VALUES (2, '00000000000000000000000000000000', '{"question": "Who won the cup?", "answer": "The library holds no answer.", "outcome": "declined", "sources": [], "sentences": [], "trail": [], "notices": [], "inherited": []}');
INSERT INTO turns VALUES (3, '00000000000000000000000000000000', '{"question": "Shorter, please.", "answer": "Three months.", "outcome": "answered", "sources": [], "sentences": [], "trail": [], "notices": [], "inherited": ["/notes/lease.pdf"]}');
INSERT INTO turns VALUES (4, '11111111111111111111111111111111', '{"question": "When?", "answer": "", "outcome": "erased", "sources": [], "sentences": [], "trail": [], "notices": [], "inherited": []}');
INSERT INTO preferences VALUES ('theme', 'light');
