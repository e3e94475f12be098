PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE counts (kind TEXT, outcome TEXT, steps INTEGER, PRIMARY KEY (kind, outcome));
INSERT INTO "counts" VALUES('SetSpares','done',4);
INSERT INTO "counts" VALUES('Drain','done',2);
INSERT INTO "counts" VALUES('Mark','done',2);
INSERT INTO "counts" VALUES('EndSteps','done',1);
INSERT INTO "counts" VALUES('GiveBack','done',1);
INSERT INTO "counts" VALUES('SetFence','done',2);
INSERT INTO "counts" VALUES('Requeue','done',2);
INSERT INTO "counts" VALUES('Assign','done',3);
INSERT INTO "counts" VALUES('RestoreComment','done',1);
INSERT INTO "counts" VALUES('DropFence','done',1);
INSERT INTO "counts" VALUES('SetGuard','done',1);
CREATE TABLE failed (node TEXT);
INSERT INTO "failed" VALUES('r02n02');
INSERT INTO "failed" VALUES('r02n08');
CREATE TABLE faults (node TEXT, rack TEXT, at REAL, until REAL, cause TEXT,
    shared INTEGER, jobs TEXT, acting INTEGER);
INSERT INTO "faults" VALUES('r02n02','r02',1798874129.7129614,NULL,'Xid 79',0,'1:5',1);
INSERT INTO "faults" VALUES('r02n08','r02',1798874152.1971083,NULL,'Xid 79',0,'3:4',1);
CREATE TABLE signs (node TEXT, kind TEXT, user TEXT, at REAL, job TEXT, nodes TEXT,
    PRIMARY KEY (node, kind, user));
CREATE TABLE spares (hour INTEGER PRIMARY KEY, idle REAL);
INSERT INTO "spares" VALUES(1798873200,360.0);
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, what TEXT NOT NULL, outcome TEXT
, job TEXT NOT NULL DEFAULT '', node TEXT NOT NULL DEFAULT '', incident TEXT NOT NULL DEFAULT '', code TEXT NOT NULL DEFAULT '', serves TEXT NOT NULL DEFAULT '');
INSERT INTO "steps" VALUES(1,1798874126.97717,'SetSpares','hold r01n[17-18],r02n[17-18],r03n[17-18] as spares','done','','r01n[17-18],r02n[17-18],r03n[17-18]','','spares-due','');
INSERT INTO "steps" VALUES(2,1798874128.7183301,'SetSpares','hold r01n[17-18],r02n[17-18] as spares','done','','r01n[17-18],r02n[17-18]','','spares-due','');
INSERT INTO "steps" VALUES(3,1798874129.745446,'Drain','drain r02n02 (nvl: Xid 79)','done','','r02n02','1-1798874129','node-failed','');
INSERT INTO "steps" VALUES(4,1798874129.7589982,'Mark','mark job 1: r02n02 failed, and it is swapped to r02n05','done','1','r02n02','1-1798874129','node-failed','');
INSERT INTO "steps" VALUES(5,1798874129.7752309,'EndSteps','end step 0 of job 1, for its supervisor to start again','done','1','r02n02','1-1798874129','node-failed','');
INSERT INTO "steps" VALUES(6,1798874130.3787797,'GiveBack','take r02n02 out of job 1, which runs on','done','1','r02n02','1-1798874129','node-failed','');
INSERT INTO "steps" VALUES(7,1798874130.428942,'Mark','mark job 1: it runs on without r02n02','done','1','r02n02','1-1798874129','swapped','');
INSERT INTO "steps" VALUES(8,1798874129.0,'NodeOut','node r02n02 is drained','seen','','r02n02','','','');
INSERT INTO "steps" VALUES(9,1798874130.5848832,'SetSpares','hold r01n[17-18],r02n18 as spares','done','','r01n[17-18],r02n18','','spares-due','');
INSERT INTO "steps" VALUES(10,1798874141.9122281,'SetFence','fence r02n[06-07] for job 2','done','2','r02n[06-07]','2-1798874141','stalled','');
INSERT INTO "steps" VALUES(11,1798874141.9201899,'Requeue','requeue job 2: it stalled','done','2','','2-1798874141','stalled','');
INSERT INTO "steps" VALUES(12,1798874142.2498286,'Assign','start job 2 in nvl-fence-2, with a time limit of 719 min','done','2','','2-1798874141','stalled','');
INSERT INTO "steps" VALUES(13,1798874143.0488379,'Assign','start job 2 in nvl-fence-2','done','2','','2-1798874141','stalled','');
INSERT INTO "steps" VALUES(14,1798874144.0960193,'Assign','put job 2 in no reservation','done','2','','2-1798874141','running','');
INSERT INTO "steps" VALUES(15,1798874144.1033237,'RestoreComment','give job 2 its own comment back','done','2','','2-1798874141','running','');
INSERT INTO "steps" VALUES(16,1798874144.1164124,'DropFence','remove the fence of job 2: it is running','done','2','','2-1798874141','running','');
INSERT INTO "steps" VALUES(17,1798874152.2341497,'SetGuard','start no job on r01n[01-18],r02n[01-08,12-17],r03n[01-18], so that job 3 keeps its quota','done','3','r02n08','3-1798874152','quota-at-risk','');
INSERT INTO "steps" VALUES(18,1798874152.2425818,'Drain','drain r02n08 (nvl: Xid 79)','done','','r02n08','3-1798874152','node-failed','');
INSERT INTO "steps" VALUES(19,1798874152.2524056,'SetFence','fence r02n[09-11,18] for job 3','done','3','r02n[08-11,18]','3-1798874152','node-failed','');
INSERT INTO "steps" VALUES(20,1798874152.268481,'Requeue','requeue job 3: r02n08 failed','done','3','r02n08','3-1798874152','node-failed','');
INSERT INTO "steps" VALUES(21,1798874152.2794793,'SetSpares','hold r01n[17-18] as spares','done','','r01n[17-18]','','spares-due','');
INSERT INTO "steps" VALUES(22,1798874152.0,'NodeOut','node r02n08 is drained','seen','','r02n08','','','');
CREATE TRIGGER count_step AFTER UPDATE OF outcome ON steps WHEN old.outcome ISNULL BEGIN
        INSERT OR IGNORE INTO counts VALUES (new.kind, substr(new.outcome, 1, instr(new.outcome || ':', ':') - 1), 0);
        UPDATE counts SET steps = steps + 1
            WHERE kind = new.kind AND outcome = substr(new.outcome, 1, instr(new.outcome || ':', ':') - 1);
    END;
COMMIT;
