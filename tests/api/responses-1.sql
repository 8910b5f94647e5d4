BEGIN TRANSACTION;
CREATE TABLE outputs (
    id TEXT NOT NULL, number INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE,
    PRIMARY KEY (number, id)) WITHOUT ROWID;
INSERT INTO "outputs" VALUES('msg_2cab273fe00db5fecfae9ad30000',1);
INSERT INTO "outputs" VALUES('msg_e59f755d86259024635e345e0000',2);
CREATE TABLE quotas (tenant TEXT PRIMARY KEY, used INTEGER NOT NULL);
INSERT INTO "quotas" VALUES('',3543);
CREATE TABLE responses (
    number INTEGER PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL, conversation TEXT NOT NULL,
    parent INTEGER REFERENCES responses, size INTEGER NOT NULL, response TEXT, items TEXT NOT NULL,
    UNIQUE (tenant, id));
INSERT INTO "responses" VALUES(1,'','resp_2cab273fe00db5fecfae9ad3','kept',NULL,1508,NULL,'[{"role": "user", "content": "First \u00e9."}, {"id": "msg_2cab273fe00db5fecfae9ad30000", "type": "message", "status": "incomplete", "content": [{"type": "output_text", "text": "isas146", "annotations": [], "logprobs": []}], "role": "assistant"}]');
INSERT INTO "responses" VALUES(2,'','resp_e59f755d86259024635e345e','kept',1,1494,'{"id": "resp_e59f755d86259024635e345e", "object": "response", "created_at": 1798616344, "model": "", "status": "incomplete", "output": [{"id": "msg_e59f755d86259024635e345e0000", "type": "message", "status": "incomplete", "content": [{"type": "output_text", "text": "_LENushi", "annotations": [], "logprobs": []}], "role": "assistant"}], "error": null, "incomplete_details": {"reason": "max_output_tokens"}, "usage": {"input_tokens": 47, "input_tokens_details": {"cached_tokens": 32, "cache_write_tokens": 0}, "output_tokens": 2, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": 49}, "instructions": null, "max_output_tokens": 2, "previous_response_id": "resp_2cab273fe00db5fecfae9ad3", "reasoning": null, "temperature": null, "top_p": null, "prompt_cache_key": null, "prompt_cache_retention": null, "user": null, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "metadata": {}, "store": true, "text": {"format": {"type": "text"}}, "truncation": "disabled", "warmline": {"conversation": "kept", "miss": null, "changes": [], "context": {"window": 39999, "tokens": 47, "usage": 0.0012, "composition": {"instructions": 0, "tools": 0, "history": 47, "task_material": 0, "free": 39952}, "staleness": 0.1915, "warnings": {}}}}','[{"role": "user", "content": "Second."}, {"id": "msg_e59f755d86259024635e345e0000", "type": "message", "status": "incomplete", "content": [{"type": "output_text", "text": "_LENushi", "annotations": [], "logprobs": []}], "role": "assistant"}]');
INSERT INTO "responses" VALUES(3,'','thread/msg_6baff308f67db0308bf64502','conv_e28126556c7f29f6be8f7b01',NULL,541,'{"system": "Be brief.", "tools": null, "id": "thread/msg_6baff308f67db0308bf64502", "output": [], "warmline": {"conversation": "conv_e28126556c7f29f6be8f7b01", "miss": {"cause": "cold", "where": "", "tokens": 19}, "changes": [], "context": {"window": 39999, "tokens": 19, "usage": 0.0005, "composition": {"instructions": 9, "tools": 0, "history": 10, "task_material": 0, "free": 39980}, "staleness": 0.0, "warnings": {}}}}','[{"role": "user", "content": "A thread."}, {"role": "assistant", "content": [{"type": "text", "text": "oxelobjects"}]}]');
CREATE INDEX by_parent ON responses (parent);
CREATE INDEX by_conversation ON responses (tenant, conversation);
CREATE INDEX by_age ON responses (tenant, number) WHERE response IS NOT NULL;
CREATE INDEX by_item ON outputs (id);
CREATE TRIGGER charge AFTER INSERT ON responses BEGIN
    INSERT INTO quotas VALUES (new.tenant, new.size) ON CONFLICT DO UPDATE SET used = used + new.size; END;
CREATE TRIGGER refund AFTER DELETE ON responses BEGIN
    UPDATE quotas SET used = used - old.size WHERE tenant = old.tenant; END;
COMMIT;
PRAGMA user_version = 1;
