import com.sun.source.tree.*;
import com.sun.source.util.*;
import java.io.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.util.*;
import java.util.concurrent.*;
import javax.tools.*;

/** A warm javac. A request is a line of tab-separated fields: seconds, options, "--", sources. */
public class Compiler {
    static final JavaCompiler JAVAC = ToolProvider.getSystemJavaCompiler();
    /** If a source has an earlier text in this folder, it is compiled only if they differ inside methods alone. */
    static final String EARLIER = "/tmp/.harness/earlier";
    static List<String> lastOptions;
    /** It holds the opened JDK and jars, which is most of what a compilation would otherwise cost. */
    static StandardJavaFileManager files;

    public static void main(String[] arguments) throws Exception {
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        ExecutorService worker = Executors.newSingleThreadExecutor(job -> new Thread(null, job, "javac", 64 << 20));
        for (String line; (line = requests.readLine()) != null; ) {
            List<String> fields = Arrays.asList(line.split("\t"));
            int divider = fields.lastIndexOf("--");
            Future<String> answer =
                worker.submit(() -> compile(fields.subList(1, divider), fields.subList(divider + 1, fields.size())));
            try {
                System.out.println(answer.get(Long.parseLong(fields.get(0)), TimeUnit.SECONDS));
            } catch (TimeoutException error) {
                System.out.println("{\"limit\": \"timeout\"}");
            } catch (ExecutionException error) {
                boolean isFull = error.getCause() instanceof OutOfMemoryError;
                System.out.println(isFull ? "{\"limit\": \"out_of_memory\"}" : result(1, error.getCause().toString()));
            }
        }
        System.exit(0);
    }

    static String compile(List<String> options, List<String> sources) throws IOException {
        if (!options.equals(lastOptions)) {
            if (files != null) files.close();
            files = JAVAC.getStandardFileManager(null, null, null);
            lastOptions = options;
        }
        for (String source : sources) {
            if (new File(EARLIER + source).exists() && !outline(EARLIER + source).equals(outline(source))) {
                return result(1, "more than the bodies of methods has changed");
            }
        }
        Files.createDirectories(Paths.get(options.get(options.indexOf("-d") + 1)));
        StringWriter messages = new StringWriter();
        boolean works = JAVAC.getTask(messages, files, null, options, null, files.getJavaFileObjectsFromStrings(sources)).call();
        return result(works ? 0 : 1, messages.toString());
    }

    /** The source's text around the bodies of its methods. */
    static List<String> outline(String source) throws IOException {
        JavacTask task = (JavacTask) JAVAC.getTask(
            null, files, problem -> {}, Arrays.asList("-encoding", "UTF-8"), null, files.getJavaFileObjects(source));
        CompilationUnitTree unit = task.parse().iterator().next();
        SourcePositions positions = Trees.instance(task).getSourcePositions();
        String text = unit.getSourceFile().getCharContent(true).toString();
        List<String> parts = new ArrayList<>();
        int[] end = {0};
        new TreeScanner<Void, Void>() {
            public Void visitMethod(MethodTree method, Void none) {
                if (method.getBody() != null) {
                    parts.add(text.substring(end[0], (int) positions.getStartPosition(unit, method.getBody())));
                    end[0] = (int) positions.getEndPosition(unit, method.getBody());
                }
                return null;
            }
        }.scan(unit, null);
        parts.add(text.substring(end[0]));
        return parts;
    }

    static String result(int status, String messages) {
        StringBuilder json = new StringBuilder("{\"exit_code\": " + status + ", \"stderr\": \"");
        messages.chars().limit(status == 0 ? 0 : 4000).forEach(unit -> json.append(String.format("\\u%04x", unit)));
        return json + "\"}";
    }
}
