-- The 30 commonest sequences of tool calls, in sessions whose calls are all known
WITH paths AS (
    SELECT service, session_id, weight, coalesce(string_agg(name, ' > ' ORDER BY position), '(no tool)') AS path
    FROM sessions LEFT JOIN tool_calls USING (service, session_id)
    WHERE complete AND tools_known AND weight IS NOT NULL AND (service, session_id) IN (FROM production)
    GROUP BY ALL
)
SELECT
    service, path, count(*) AS session_count,
    round(sum(weight) / sum(sum(weight)) OVER (PARTITION BY service), 6) AS share,
    min(session_id) AS example
FROM paths
GROUP BY service, path
ORDER BY share DESC, service, path
LIMIT 30
