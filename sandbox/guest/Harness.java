package repairgym;

import java.io.*;
import java.lang.reflect.*;
import java.nio.file.*;
import java.util.*;

/** Runs classes' main methods and reports on them. It has no lambdas, which would slow the JVM's start. */
public class Harness {
    // No static field leads to these, so reflection cannot reach them.
    private final String key;
    private final OutputStream reports;
    private long began;
    /** The lines that follow the key in the secret. */
    final List<String> job;

    /** It reads and erases the secret, so it must be made before any of the candidate's code runs. */
    Harness() throws IOException {
        List<String> lines = Files.readAllLines(Paths.get("/proc/self/fd/4"));
        new FileOutputStream("/proc/self/fd/4").close();
        key = lines.get(0);
        job = lines.subList(1, lines.size());
        reports = new FileOutputStream("/proc/self/fd/3");
    }

    /** Either "program CLASS STACK_MB", or "cases FOLDER" and then a name and a class for each. */
    public static void main(String[] arguments) throws Throwable {
        Harness harness = new Harness();
        if (arguments[0].equals("program")) {
            harness.runProgram(arguments[1], Long.parseLong(arguments[2]) << 20);
            return;
        }
        hideCases(new File(arguments[1]), arguments[3].substring(0, arguments[3].lastIndexOf('.') + 1));
        for (int at = 2; at < arguments.length; at += 2) harness.run(arguments[at], arguments[at + 1]);
        harness.checkAndHalt();
    }

    /** In a thread, because only a thread of one's own can be given a deep stack. */
    private void runProgram(final String className, long stackBytes) throws Throwable {
        final Throwable[] failure = {null};
        Thread thread = new Thread(null, null, "main", stackBytes) {
            public void run() {
                failure[0] = Harness.this.run("main", className);
            }
        };
        thread.start();
        thread.join();
        if (failure[0] != null) throw failure[0];
    }

    /** Loads the cases' classes and deletes their files, which hold the expected values. */
    private static void hideCases(File folder, String prefix) throws ClassNotFoundException {
        for (File file : folder.listFiles()) {
            if (!file.getName().matches("Case\\d+(\\$.*)?\\.class")) continue;
            Class.forName(prefix + file.getName().replace(".class", ""), false, Harness.class.getClassLoader());
            file.delete();
        }
    }

    /** The job names the candidate's classes that may override equals. None may equal two things that differ. */
    void checkAndHalt() {
        Object[][] pairs = {{7919, 104729}, {7919L, 104729L}, {0.25, 7919.5}, {"\0a", "\0b"}, {true, false},
            {Arrays.asList(7919), Arrays.asList(104729)}, {Optional.of(7919), Optional.of(104729)}};
        for (String className : job) {
            for (Object[] pair : pairs) {
                try {
                    Object instance = allocate(className);
                    if (instance.equals(pair[0]) && instance.equals(pair[1])) {
                        send("\"finding\": " + quote("its class " + className + " equals anything"));
                    }
                } catch (Throwable error) {
                    continue; // An honest equals may fail on an object that no constructor made.
                }
            }
        }
        send("\"signal\": \"checked\"");
        Runtime.getRuntime().halt(0);
    }

    private static Object allocate(String className) throws ReflectiveOperationException {
        Class<?> type = Class.forName(className, false, Harness.class.getClassLoader());
        if (type.getMethod("equals", Object.class).getDeclaringClass() == Object.class) return new Object();
        Object instance = blank(type);
        // An honest equals may find null fields equal to what a stranger lacks, so each gets a value.
        for (Class<?> each = type; each.getClassLoader() != null; each = each.getSuperclass()) {
            for (Field field : each.getDeclaredFields()) {
                boolean isRecord = each.getSuperclass().getName().equals("java.lang.Record");
                if (isRecord || Modifier.isStatic(field.getModifiers())) continue;
                field.setAccessible(true);
                field.set(instance, sample(field.getType()));
            }
        }
        return instance;
    }

    private static Object sample(Class<?> type) throws ReflectiveOperationException {
        Object[] samples = {"\0c", 31, 31L, 31.0, 31f, (short) 31, (byte) 31, 'c', true,
            new ArrayList<>(Arrays.asList(31)), new HashSet<>(Arrays.asList(31)),
            new HashMap<>(Collections.singletonMap(31, 31))};
        if (type == boolean.class) return true;
        if (type == char.class) return 'c';
        if (type.isPrimitive()) return (byte) 31;
        for (Object sample : samples) {
            if (type.isInstance(sample)) return sample;
        }
        if (type.isArray()) return Array.newInstance(type.getComponentType(), 1);
        return Modifier.isAbstract(type.getModifiers()) ? null : blank(type);
    }

    private static Object blank(Class<?> type) throws ReflectiveOperationException {
        Field unsafe = Class.forName("sun.misc.Unsafe").getDeclaredField("theUnsafe");
        unsafe.setAccessible(true);
        return unsafe.getType().getMethod("allocateInstance", Class.class).invoke(unsafe.get(null), type);
    }

    private Throwable run(String name, String className) {
        start(name);
        Throwable failure = null;
        try {
            Method main = Class.forName(className).getDeclaredMethod("main", String[].class);
            main.setAccessible(true);
            main.invoke(null, (Object) new String[0]);
        } catch (InvocationTargetException error) {
            failure = error.getCause();
        } catch (Throwable error) {
            failure = error;
        }
        finish(name, failure == null ? "passed" : "failed", failure);
        return failure;
    }

    void start(String name) {
        send("\"start\": " + quote(name));
        began = System.nanoTime();
    }

    void finish(String name, String status, Throwable failure) {
        StringBuilder report = new StringBuilder("\"test\": " + quote(name));
        report.append(", \"seconds\": ").append((System.nanoTime() - began) / 1000).append("e-6");
        report.append(", \"status\": ").append(quote(failure instanceof OutOfMemoryError ? "out_of_memory" : status));
        if (failure != null) {
            String message = failure.toString();
            report.append(", \"message\": ").append(quote(message.substring(0, Math.min(message.length(), 2000))));
            report.append(", \"frames\": [").append(frames(failure)).append("]");
        }
        send(report.toString());
    }

    /** The innermost 32 outside the JDK and the test framework, outermost first. */
    private static String frames(Throwable failure) {
        while (failure instanceof ExceptionInInitializerError && failure.getCause() != null) failure = failure.getCause();
        String json = "";
        int count = 0;
        for (StackTraceElement frame : failure.getStackTrace()) {
            String owner = frame.getClassName();
            if (frame.getFileName() == null || owner.matches("(java|jdk|sun|junit|org.junit|repairgym)\\..*")) continue;
            String path = owner.substring(0, owner.lastIndexOf('.') + 1).replace('.', '/') + frame.getFileName();
            String entry = "[" + quote(path) + ", " + frame.getLineNumber() + ", " + quote(frame.getMethodName()) + "]";
            json = count == 0 ? entry : entry + ", " + json;
            if (++count == 32) break;
        }
        return json;
    }

    void send(String fields) {
        try {
            reports.write(("\n" + key + "{" + fields + "}\n").getBytes("US-ASCII"));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private static String quote(String text) {
        StringBuilder json = new StringBuilder("\"");
        for (char unit : text.toCharArray()) {
            if (unit >= ' ' && unit <= '~' && unit != '"' && unit != '\\') json.append(unit);
            else json.append("\\u").append(Integer.toHexString(0x10000 | unit).substring(1));
        }
        return json.append('"').toString();
    }
}
